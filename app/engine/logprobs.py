"""Log-probabilities of chosen tokens and of prompts. Only the steps that ask for them pay for them."""

from collections.abc import Iterable

import torch

from rwkv7.engine.messages import Logprobs
from rwkv7.sampling_params import MAX_LOGPROBS

LOGPROB_ROWS = 128  # at a time, so that memory does not grow with a prompt or a batch


class PendingLogprobs:
    """Log-probabilities on their way to the host. Call `result` once the device has done the work queued so far."""

    def __init__(self, tables: Iterable[torch.Tensor], tokens: torch.Tensor, vocab: int, counts: list[int]) -> None:
        """Each table has ROWS rows. Each row reports its token, and its count of the likeliest among `vocab`."""
        self._counts = counts
        self._parts = []
        most = min(MAX_LOGPROBS, vocab) if any(counts) else 0
        for table, chosen in zip(tables, tokens.clamp(min=0).long().split(LOGPROB_ROWS), strict=False):
            top = table[:, :vocab].topk(most)
            part = (table.gather(1, chosen[:, None])[:, 0], top.indices, top.values)
            self._parts.append([tensor.to("cpu", non_blocking=True) for tensor in part])

    def result(self) -> list[Logprobs]:
        rows = (row for part in self._parts for row in zip(*(tensor.tolist() for tensor in part), strict=True))
        return [
            Logprobs(own, tuple(zip(tokens[:count], values[:count], strict=True)))
            for (own, tokens, values), count in zip(rows, self._counts, strict=True)
        ]
