"""`forward`: the model's own output, and its state, as tensors."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch

from rwkv7.api.calls import Call
from rwkv7.engine.initial_state import InitialState
from rwkv7.engine.messages import ModelInfo, Readout
from rwkv7.engine.token_ids import checked_ids
from rwkv7.errors import RequestError
from rwkv7.service.forward_reply import ReadoutReply
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service

State = Mapping[str, torch.Tensor]
Output = Literal["logits", "hidden"]

_LAST_POSITION = 2**30  # the kernels count in 32 bits


class ForwardResult(NamedTuple):
    """Both are in float32 on the CPU, and are the caller's own.

    A state of RWKV-X also has two whole numbers: `position`, the tokens that it has read, and its attention's `window`.
    """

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
    initial = None if isinstance(state, str | None) else _initial_state(state, engine.info)
    request = GenerationRequest(prompts=[token_ids], state=name, add_special_tokens=False)
    generation, reply = service.prepare_readout(request, Readout(output, all_tokens, state=True), initial)
    columns = engine.shape.width if output == "hidden" else engine.vocab_size
    collector = _Collector(reply, (len(token_ids), columns) if all_tokens else (columns,))
    if engine.info.rings:
        position = len(token_ids) + (initial.position if initial else 0)
        collector.result.state.update(position=torch.tensor(position), window=torch.tensor(engine.shape.window))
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


def _initial_state(state: object, info: ModelInfo) -> InitialState:
    has_tensors = isinstance(state, Mapping) and all(map(torch.is_tensor, state.values()))
    tensors = dict(state) if isinstance(state, Mapping) and has_tensors else {}
    position = _take_position(tensors, info.shape.window) if info.rings else 0
    shapes = info.shapes_after(position)
    if {name: each.shape for name, each in tensors.items()} != shapes:
        raise RequestError(f"state must be a tuned state's name, or tensors of these shapes: {shapes}", "state")
    copies = {name: tensor.detach().to("cpu", torch.float32, copy=True) for name, tensor in tensors.items()}
    if not all(tensor.isfinite().all() for tensor in copies.values()):
        raise RequestError("state holds values that are not finite", "state")
    return InitialState({name: tensor.contiguous().numpy() for name, tensor in copies.items()}, position=position)


def _take_position(tensors: dict[str, torch.Tensor], window: int) -> int:
    """Remove the two numbers that a state with rings has, check them, and return its position."""
    position, own_window = (tensors.pop(name, torch.empty(0)).tolist() for name in ("position", "window"))
    if not (isinstance(position, int) and 0 <= position <= _LAST_POSITION and isinstance(own_window, int)):
        raise RequestError("state must have the position and the window that `forward` returned with it", "state")
    if own_window != window:
        raise RequestError(f"state was made with an attention window of {own_window}, and not {window}", "state")
    return position
