"""The loss of a network that starts from a given state, and its gradient with respect to that state.

The forward pass keeps only each layer's input, and the backward pass works a layer out again when it reaches it. The
logits exist a slice at a time. So memory holds the weights, a vector a token and layer, and one layer's activations.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F

from rwkv7.kernels.embed import look_up
from rwkv7.kernels.norm import layer_norm_plain
from rwkv7.model.block import Block
from rwkv7.model.differentiable import Packing, Stream, project, run_block
from rwkv7.model.network import Network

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
    packing: Packing
    tokens: torch.Tensor
    rows: torch.Tensor  # those that predict
    targets: torch.Tensor


class _Layer(NamedTuple):
    """One block's part in a forward pass, cut off from the others' so that it can be differentiated alone."""

    block: Block
    source: Stream
    state: torch.Tensor
    out: torch.Tensor


class Objective:
    """Losses are sums over the predicted tokens, in nats. States are fp32 (layers, heads, values, keys)."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._peak = _FIRST_PEAK

    def zero_state(self) -> torch.Tensor:
        shape = self._network.shape
        size = (shape.layers, shape.heads, shape.head_size, shape.head_size)
        return torch.zeros(size, device=self._network.placement.device)

    def typical_sizes(self, samples: Sequence[Sample]) -> torch.Tensor:
        """The root mean square of the states that these samples lead to from zero: (layers, heads, 1, 1)."""
        batch, sizes = self._pack(samples), []
        stream = self._embed(batch)
        for block, state in zip(self._network.blocks, self.zero_state(), strict=True):
            stream, last_states = run_block(block, batch.packing, stream, state)
            sizes.append(last_states.square().mean((0, 2, 3)).sqrt())
        return torch.stack(sizes)[..., None, None]

    def loss(self, samples: Sequence[Sample], state: torch.Tensor) -> float:
        batch = self._pack(samples)
        stream = self._embed(batch)
        for block, layer_state in zip(self._network.blocks, state, strict=True):
            stream, _ = run_block(block, batch.packing, stream, layer_state)
        return float(sum(self._loss(stream.x[rows], targets) for rows, targets in self._slices(batch)))

    def loss_and_gradient(self, samples: Sequence[Sample], state: torch.Tensor) -> tuple[float, torch.Tensor]:
        """Raises FloatingPointError if either is not finite."""
        batch = self._pack(samples)
        while True:
            layers = self._forward(batch, state)
            loss, dx = self._head_backward(batch, layers[-1].out.detach())
            gradient = self._backward(batch, layers, dx)
            if loss.isfinite() & gradient.isfinite().all():
                return float(loss), gradient
            if not loss.isfinite() or self._peak <= _LOWEST_PEAK:
                raise FloatingPointError
            self._peak *= _PEAK_STEP

    def _pack(self, samples: Sequence[Sample]) -> _Batch:
        placement = self._network.placement
        lengths = [len(sample.tokens) - 1 for sample in samples]  # nothing is predicted from the last token
        starts = list(accumulate(lengths[:-1], initial=0))
        tokens, rows, targets = list[int](), list[int](), list[int]()
        for sample, start, length in zip(samples, starts, lengths, strict=True):
            tokens += sample.tokens[:-1]
            rows += range(start + sample.given - 1, start + length)
            targets += sample.tokens[sample.given :]
        follows = torch.ones(len(tokens), 1, dtype=placement.activation_dtype)
        follows[starts] = 0
        packing = Packing(lengths, follows.to(placement.device), fused=placement.card is not None)
        return _Batch(packing, *(torch.tensor(table, device=placement.device) for table in (tokens, rows, targets)))

    def _embed(self, batch: _Batch) -> Stream:
        return Stream(look_up(self._network.embedding, batch.tokens))

    def _slices(self, batch: _Batch) -> list[tuple[torch.Tensor, torch.Tensor]]:
        size = max(_LOGITS_AT_ONCE // self._network.shape.vocab, 1)
        return list(zip(batch.rows.split(size), batch.targets.split(size), strict=True))

    def _loss(self, x: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = project([layer_norm_plain(x, self._network.final_norm)], self._network.head)
        return F.cross_entropy(logits.float(), targets, reduction="sum")

    def _forward(self, batch: _Batch, state: torch.Tensor) -> list[_Layer]:
        stream, layers = self._embed(batch), []
        with torch.set_grad_enabled(stream.x.numel() * len(state) <= _KEPT_ACTIVATIONS):
            for block, layer_state in zip(self._network.blocks, state, strict=True):
                source = stream._replace(x=stream.x.detach().requires_grad_(not block.is_first))
                leaf = layer_state.detach().requires_grad_()
                stream, _ = run_block(block, batch.packing, source, leaf)
                layers.append(_Layer(block, source, leaf, stream.x))
        return layers

    def _head_backward(self, batch: _Batch, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss, and its gradient with respect to `x` times the peak."""
        loss, dx = x.new_zeros(()), torch.zeros_like(x)
        for rows, targets in self._slices(batch):
            chosen = x[rows].requires_grad_()
            part = self._loss(chosen, targets)
            (dx[rows],) = torch.autograd.grad(part * self._peak, chosen)
            loss += part.detach()
        return loss, dx

    def _backward(self, batch: _Batch, layers: list[_Layer], dx: torch.Tensor) -> torch.Tensor:
        """Empties `layers`, to free each as soon as it is done."""
        scale, gradients = dx.new_full((), self._peak), []
        while layers:
            block, source, state, out = layers.pop()
            if not out.requires_grad:
                out = run_block(block, batch.packing, source, state)[0].x
            gain = self._peak / torch.linalg.vector_norm(dx, torch.inf).clamp_min(1e-20)
            scale = scale * gain
            leaves = (state,) if block.is_first else (state, source.x)
            d_state, *d_source = torch.autograd.grad(out.flatten() @ dx.flatten() * gain, leaves)
            gradients.append(d_state / scale)
            dx = d_source[0] if d_source else dx
        return torch.stack(gradients[::-1])
