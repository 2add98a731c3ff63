"""`Rwkv7Layer.forward` for one token of one sequence on a CPU, with NumPy between the products.

Each product pushes torch's code out of the caches, so that even a small operation takes it some ten microseconds, and
all of them together as long as the products. NumPy's take one or two.
"""

from collections.abc import Sequence

import numpy as np
import torch

from rwkv7.kernels.norm.layer_norm import EPSILON
from rwkv7.kernels.norm.token_shift import TokenShift
from rwkv7.kernels.wkv.common import FASTEST_LOG_DECAY, KEY_EPSILON
from rwkv7.model.backends.tiled.matrix import Floats, Tiled
from rwkv7.model.layers.rwkv7 import Rwkv7Layer, Rwkv7State


class LoneStep:
    """Needs tiled weights and an fp32 state."""

    def __init__(self, blocks: Sequence[Rwkv7Layer], states: Sequence[Rwkv7State]) -> None:
        self._layers = [_Layer(block, state) for block, state in zip(blocks, states, strict=True)]

    def run(self, x: torch.Tensor, slot: int) -> None:
        """x: (width,), changed in place."""
        stream, first_v = x.numpy(), None
        with np.errstate(all="ignore"):  # what is not finite reaches the logits, and is reported there
            for layer in self._layers:
                first_v = layer.mix_time(stream, first_v, slot)
                layer.mix_channels(stream, slot)


class _Shift:
    def __init__(self, shift: TokenShift, states: torch.Tensor) -> None:
        self._weight, self._bias, self._mixes, self._states = (t.numpy() for t in (*shift.norm, shift.mixes, states))

    def __call__(self, x: Floats, slot: int) -> Floats:
        u = _standardized(x, EPSILON) * self._weight + self._bias
        mixed: Floats = (self._states[slot] - u) * self._mixes + u
        self._states[slot] = u
        return mixed


class _Layer:
    def __init__(self, block: Rwkv7Layer, state: Rwkv7State) -> None:
        time, channel = block.time_mix, block.channel_mix
        self._time_shift = _Shift(time.shift, state.time_shift)
        self._channel_shift = _Shift(channel.shift, state.channel_shift)
        weights: list[object] = [projection.weight for projection in time.projections]
        weights += [time.expansion.weight, channel.key.weight, time.output, channel.value]
        tiled = [weight for weight in weights if isinstance(weight, Tiled)]
        self._rkv, self._low_rank, self._expansion, self._key, self._output, self._value = tiled
        self._bounds = time.expansion.bounds()
        self._states = state.wkv.numpy()
        self._heads = self._states.shape[1:3]
        vectors = torch.stack(time.wkv[:-1]).numpy().reshape(-1, *self._heads)
        self._biases, self._vectors, self._epsilon = vectors[:3], tuple(vectors[3:]), time.wkv.epsilon

    def mix_time(self, x: Floats, first_v: Floats | None, slot: int) -> Floats:
        """Returns the first layer's v."""
        mixed = self._time_shift(x, slot)
        r, k, v = self._rkv.multiply_one(mixed).reshape(3, *self._heads)
        inner = self._low_rank.multiply_one(mixed)
        of_decay, of_gate = slice(self._bounds[1]), slice(self._bounds[3], None)
        inner[of_decay], inner[of_gate] = np.tanh(inner[of_decay]), _sigmoid(inner[of_gate])
        gates = self._expansion.multiply_one(inner[None]).reshape(4, *self._heads)
        decay, rate, residual = _sigmoid(gates[:3] + self._biases)

        removal_scale, key_rate, bonus, norm_weight, norm_bias = self._vectors
        removal = k * removal_scale
        removal /= np.maximum(np.sqrt(_sum(removal * removal)), KEY_EPSILON)
        k = k * ((rate - 1) * key_rate + 1)
        first_v = v if first_v is None else first_v
        v = (first_v - v) * residual + v

        state = self._states[slot]
        removed = state @ removal[:, :, None]
        state *= np.exp(decay * FASTEST_LOG_DECAY)[:, None]
        values = np.concatenate([v[:, :, None], -removed], 2)
        state += values @ np.concatenate([k[:, None], (removal * rate)[:, None]], 1)
        y = _standardized((state @ r[:, :, None])[:, :, 0], self._epsilon) * norm_weight + norm_bias
        x += self._output.multiply_one(((y + _sum(r * k * bonus) * v) * gates[3]).reshape(1, -1))
        return first_v

    def mix_channels(self, x: Floats, slot: int) -> None:
        hidden = self._key.multiply_one(self._channel_shift(x, slot))
        (active,) = (~(hidden <= 0)).nonzero()  # which keeps a NaN
        x += self._value.sum_rows(active, np.square(hidden[active]), np.zeros(1, np.int64))[0]


def _sum(x: Floats) -> Floats:
    total: Floats = np.add.reduce(x, -1, keepdims=True)
    return total


def _standardized(x: Floats, epsilon: float) -> Floats:
    centred: Floats = x - _sum(x) / x.shape[-1]
    centred /= np.sqrt(_sum(centred * centred) / x.shape[-1] + epsilon)
    return centred


def _sigmoid(x: Floats) -> Floats:
    denominator: Floats = 1 + np.exp(-x)
    return 1 / denominator
