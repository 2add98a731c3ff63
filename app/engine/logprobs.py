"""Log-probabilities of chosen tokens and of prompts. Only the steps that ask for them pay for them."""

from collections.abc import Iterable, Sequence

import torch

from rwkv7.engine.messages import Logprobs
from rwkv7.sampling_params import MAX_LOGPROBS

ROWS = 128  # at a time, so that memory does not grow with a prompt or a batch


class Scores:
    """On their way to the host. `result` may be called once the work queued before it is done."""

    def __init__(self, tables: Iterable[torch.Tensor], tokens: torch.Tensor, vocab: int) -> None:
        """`tables` hold the log-probabilities of ROWS rows each. Rows past `vocab` have no text, so are not listed."""
        self._parts = []
        for table, chosen in zip(tables, tokens.clamp(min=0).long().split(ROWS), strict=False):
            top = table[:, :vocab].topk(min(MAX_LOGPROBS, vocab))
            part = (table.gather(1, chosen[:, None])[:, 0], top.indices, top.values)
            self._parts.append([tensor.to("cpu", non_blocking=True) for tensor in part])

    def result(self, counts: Sequence[int]) -> list[Logprobs]:
        """With this many of the likeliest tokens for each row."""
        rows = (row for part in self._parts for row in zip(*(tensor.tolist() for tensor in part), strict=True))
        return [
            Logprobs(own, tuple(zip(tokens[:count], values[:count], strict=True)))
            for (own, tokens, values), count in zip(rows, counts, strict=True)
        ]
