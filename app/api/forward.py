"""`forward`: the model's own output, and its state, as tensors."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch

from rwkv7.api.calls import Call
from rwkv7.engine.initial_state import InitialState
from rwkv7.engine.messages import Readout
from rwkv7.engine.token_ids import checked_ids
from rwkv7.errors import RequestError
from rwkv7.service.forward_reply import ReadoutReply
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service

State = Mapping[str, torch.Tensor]
Output = Literal["logits", "hidden"]


class ForwardResult(NamedTuple):
    """Both are in float32 on the CPU, and are the caller's own."""

    output: torch.Tensor  # (vocabulary) or (width), after a dimension of tokens if all were asked for
    state: dict[str, torch.Tensor]


def forward(service: Service, tokens: object, state: object, output: Output, all_tokens: bool) -> Call[ForwardResult]:
    engine = service.engine
    if output not in ("logits", "hidden"):
        raise RequestError(f"output must be 'logits' or 'hidden', not {output!r:.40}", "output")
    if not (isinstance(tokens, list) and tokens):
        raise RequestError("tokens must be a non-empty list of token ids", "tokens")
    token_ids = checked_ids(tokens, engine.vocab_size, "tokens")
    name = state if isinstance(state, str) else None
    initial = None if isinstance(state, str | None) else _initial_state(state, engine.info.state_shapes)
    request = GenerationRequest(prompts=[token_ids], state=name, add_special_tokens=False)
    generation, reply = service.prepare_readout(request, Readout(output, all_tokens, state=True), initial)
    columns = engine.shape.width if output == "hidden" else engine.vocab_size
    collector = _Collector(reply, (len(token_ids), columns) if all_tokens else (columns,))
    return Call(generation, lambda: collector.result, after_round=collector.take_chunks)


class _Collector:
    def __init__(self, reply: ReadoutReply, shape: tuple[int, ...]) -> None:
        self.result = ForwardResult(torch.empty(shape, dtype=torch.float32, device="cpu"), {})
        self._reply = reply
        self._unfilled = self.result.output.view(-1, shape[-1]).numpy()

    def take_chunks(self) -> None:
        while self._reply.chunks:
            rows, state = self._reply.chunks.popleft()
            self._unfilled[: len(rows)] = rows
            self._unfilled = self._unfilled[len(rows) :]
            self.result.state.update({name: torch.from_numpy(each.astype("float32")) for name, each in state.items()})


def _initial_state(state: object, shapes: Mapping[str, tuple[int, ...]]) -> InitialState:
    has_tensors = isinstance(state, Mapping) and all(map(torch.is_tensor, state.values()))
    if not (
        isinstance(state, Mapping) and has_tensors and {name: each.shape for name, each in state.items()} == shapes
    ):
        raise RequestError(f"state must be a tuned state's name, or tensors of these shapes: {dict(shapes)}", "state")
    copies = {name: tensor.detach().to("cpu", torch.float32, copy=True) for name, tensor in state.items()}
    if not all(tensor.isfinite().all() for tensor in copies.values()):
        raise RequestError("state holds values that are not finite", "state")
    return InitialState({name: tensor.contiguous().numpy() for name, tensor in copies.items()})
