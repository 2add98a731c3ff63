"""The loss of a network that starts from a given state, and its gradient with respect to that state.

The forward pass keeps only each layer's input, and the backward pass works a layer out again when it reaches it. The
logits exist a slice at a time. So memory holds the weights, a vector a token and layer, and one layer's activations.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F

from rwkv7.kernels.norm.layer_norm import layer_norm_reference
from rwkv7.model.layers.base import Layer, ResidualStream
from rwkv7.model.layers.rwkv7 import Rwkv7State
from rwkv7.model.network import Network
from rwkv7.model.training.operations import TrainingOperations, multiply

_LOGITS_AT_ONCE = 2**26
_KEPT_ACTIVATIONS = 2**22  # tokens × width × layers, up to which nothing is worked out twice; under a gigabyte
# Each layer's incoming gradient is scaled to peak here, far from both ends of fp16. An overflow lowers it for good.
_FIRST_PEAK, _PEAK_STEP, _LOWEST_PEAK = 2.0**6, 2.0**-4, 2.0**-10


class Sample(NamedTuple):
    tokens: Sequence[int]
    given: int  # how many of them are only read, at least one; the others are predicted

    @property
    def predicted(self) -> int:
        return len(self.tokens) - self.given


class _Batch(NamedTuple):
    ops: TrainingOperations
    rows: torch.Tensor  # those that predict
    targets: torch.Tensor


class _LayerPass(NamedTuple):
    """One layer's part in a forward pass, cut off from the others' so that it can be differentiated alone."""

    layer: Layer
    source: ResidualStream
    state: torch.Tensor
    out: torch.Tensor


class Objective:
    """Losses are sums over the predicted tokens, in nats. States are fp32 (layers, heads, values, keys)."""

    def __init__(self, network: Network, fused: bool | None = None) -> None:
        """`fused` says whether the recurrence runs on the Triton kernels. By default it does where they work."""
        self._network, self._fused = network, fused
        self._peak = _FIRST_PEAK

    def zero_state(self) -> torch.Tensor:
        shape = self._network.shape
        size = (shape.layers, shape.heads, shape.head_size, shape.head_size)
        return torch.zeros(size, device=self._network.backend.device)

    def typical_sizes(self, samples: Sequence[Sample]) -> torch.Tensor:
        """Return the root mean square of the states that these samples lead to from zero: (layers, heads, 1, 1)."""
        ops, sizes = self._pack(samples).ops, []
        stream = ResidualStream(ops.embed(self._network.embedding))
        for layer, state in zip(self._network.layers, self.zero_state(), strict=True):
            stream = layer.forward(ops, stream, _starting_from(state))
            sizes.append(ops.last_states.square().mean((0, 2, 3)).sqrt())
        return torch.stack(sizes)[..., None, None]

    def loss(self, samples: Sequence[Sample], state: torch.Tensor) -> float:
        batch = self._pack(samples)
        x = self._network.forward(batch.ops, [_starting_from(layer_state) for layer_state in state])
        return float(sum(self._loss(x[rows], targets) for rows, targets in self._slices(batch)))

    def loss_and_gradient(self, samples: Sequence[Sample], state: torch.Tensor) -> tuple[float, torch.Tensor]:
        """Return the loss and its gradient. Raises FloatingPointError if either is not finite."""
        batch = self._pack(samples)
        while True:
            passes = self._forward(batch, state)
            loss, dx = self._head_backward(batch, passes[-1].out.detach())
            gradient = self._backward(batch, passes, dx)
            if loss.isfinite() & gradient.isfinite().all():
                return float(loss), gradient
            if not loss.isfinite() or self._peak <= _LOWEST_PEAK:
                raise FloatingPointError
            self._peak *= _PEAK_STEP

    def _pack(self, samples: Sequence[Sample]) -> _Batch:
        device = self._network.backend.device
        lengths = [len(sample.tokens) - 1 for sample in samples]  # nothing is predicted from the last token
        starts = list(accumulate(lengths[:-1], initial=0))
        tokens, rows, targets = list[int](), list[int](), list[int]()
        for sample, start, length in zip(samples, starts, lengths, strict=True):
            tokens += sample.tokens[:-1]
            rows += range(start + sample.given - 1, start + length)
            targets += sample.tokens[sample.given :]
        all_tokens = torch.tensor(tokens, device=device)
        ops = TrainingOperations(all_tokens, lengths, self._network.backend.activation_dtype, self._fused)
        return _Batch(ops, torch.tensor(rows, device=device), torch.tensor(targets, device=device))

    def _slices(self, batch: _Batch) -> list[tuple[torch.Tensor, torch.Tensor]]:
        size = max(_LOGITS_AT_ONCE // self._network.shape.vocab, 1)
        return list(zip(batch.rows.split(size), batch.targets.split(size), strict=True))

    def _loss(self, x: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = multiply(layer_norm_reference(x, self._network.final_norm), self._network.head)
        return F.cross_entropy(logits.float(), targets, reduction="sum")

    def _forward(self, batch: _Batch, state: torch.Tensor) -> list[_LayerPass]:
        stream, passes = ResidualStream(batch.ops.embed(self._network.embedding)), []
        with torch.set_grad_enabled(stream.x.numel() * len(state) <= _KEPT_ACTIVATIONS):
            for index, layer in enumerate(self._network.layers):
                # No state has acted on the first layer's input or projections, so they need no gradient.
                source = stream._replace(x=stream.x.detach().requires_grad_(index > 0))
                leaf = state[index].detach().requires_grad_()
                stream = layer.forward(batch.ops, source, _starting_from(leaf))
                passes.append(_LayerPass(layer, source, leaf, stream.x))
        return passes

    def _head_backward(self, batch: _Batch, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the loss, and its gradient with respect to `x` times the peak."""
        loss, dx = x.new_zeros(()), torch.zeros_like(x)
        for rows, targets in self._slices(batch):
            chosen = x[rows].requires_grad_()
            part = self._loss(chosen, targets)
            (dx[rows],) = torch.autograd.grad(part * self._peak, chosen)
            loss += part.detach()
        return loss, dx

    def _backward(self, batch: _Batch, passes: list[_LayerPass], dx: torch.Tensor) -> torch.Tensor:
        """Return the state's gradient. Empties `passes`, to free each as soon as it is done."""
        scale, gradients = dx.new_full((), self._peak), []
        while passes:
            layer, source, state, out = passes.pop()
            if not out.requires_grad:
                out = layer.forward(batch.ops, source, _starting_from(state)).x
            gain = self._peak / torch.linalg.vector_norm(dx, torch.inf).clamp_min(1e-20)
            scale = scale * gain
            leaves = (state, source.x) if passes else (state,)
            d_state, *d_source = torch.autograd.grad(out.flatten() @ dx.flatten() * gain, leaves)
            gradients.append(d_state / scale)
            dx = d_source[0] if d_source else dx
        return torch.stack(gradients[::-1])


def _starting_from(wkv: torch.Tensor) -> Rwkv7State:
    unused = wkv.new_empty(0)  # training's token shifts start from zero
    return Rwkv7State(unused, wkv, unused)
