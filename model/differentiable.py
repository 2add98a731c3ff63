"""`Block.forward` in operations that autograd can follow, over packed sequences that all start from one state."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from rwkv7.kernels.expand import Expansion
from rwkv7.kernels.norm import layer_norm_plain
from rwkv7.kernels.norm_shift import Shift
from rwkv7.kernels.projection import LINEAR, RELU_SQUARED, SIGMOID, TANH, Projection
from rwkv7.kernels.wkv import WkvInputs, read_out_plain, to_heads_plain
from rwkv7.kernels.wkv_autograd import kernels_work, recur
from rwkv7.kernels.wkv_tiles import Tokens
from rwkv7.model.block import Block

_ACTIVATIONS: dict[int, Callable[[torch.Tensor], torch.Tensor]] = {
    LINEAR: lambda x: x,
    TANH: torch.tanh,
    SIGMOID: torch.sigmoid,
    RELU_SQUARED: lambda x: x.relu() * x,
}


class Packing(NamedTuple):
    lengths: Sequence[int]
    follows: torch.Tensor  # (rows, 1): 0 in a sequence's first row and else 1, in the activations' dtype
    fused: bool  # whether the Triton kernels run


class Stream(NamedTuple):
    """What passes from layer to layer."""

    x: torch.Tensor  # fp32 (rows, width)
    first_projected: torch.Tensor | None = None  # no state has acted on it yet, so it needs no gradient


def run_block(block: Block, packing: Packing, stream: Stream, state: torch.Tensor) -> tuple[Stream, torch.Tensor]:
    """Also returns each sequence's last state. state: fp32 (heads, values, keys)."""
    x = stream.x
    projected = project(_shift(x, block.time_shift, packing), block.projection)
    first_projected = projected if stream.first_projected is None else stream.first_projected
    gates = _expand(projected[:, 3 * x.shape[1] :], block.expansion)
    heads = to_heads_plain(WkvInputs(projected, first_projected, gates), block.wkv, slice(None), state.shape[-1])
    tokens = Tokens(heads.r, heads.log_decay, heads.k, heads.v, -heads.removal, heads.replacement)
    states = state.expand(len(packing.lengths), -1, -1, -1)
    fused = packing.fused and (not states.is_cuda or kernels_work(tokens, states))
    y, last_states = recur(tokens, states, packing.lengths, fused=fused)
    x = x + _multiply(read_out_plain(y, heads, gates[:, 3], block.wkv), _plain(block.output))

    x = x + _multiply(project(_shift(x, block.channel_shift, packing), block.key), _plain(block.value))
    return Stream(x, first_projected), last_states


def project(inputs: Sequence[torch.Tensor], projection: Projection) -> torch.Tensor:
    parts = [
        _ACTIVATIONS[part.activation](_multiply(inputs[part.source], _plain(projection.weight)[span].T))
        for part, span in projection.spans()
    ]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _shift(x: torch.Tensor, shift: Shift, packing: Packing) -> list[torch.Tensor]:
    u = layer_norm_plain(x, shift.norm).to(shift.mixes.dtype)
    change = F.pad(u[:-1], (0, 0, 1, 0)) * packing.follows - u
    return [torch.addcmul(u, change, mix) for mix in shift.mixes]


def _expand(inner: torch.Tensor, expansion: Expansion) -> torch.Tensor:
    pairs = zip(inner.split(expansion.ranks, 1), _plain(expansion.weight).split(expansion.ranks, 1), strict=True)
    return torch.stack([part @ weight.T for part, weight in pairs], 1)


def _multiply(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    return x.to(matrix.dtype) @ matrix


def _plain(matrix: object) -> torch.Tensor:
    assert isinstance(matrix, torch.Tensor), "tuning loads neither quantized nor tiled matrices"
    return matrix
