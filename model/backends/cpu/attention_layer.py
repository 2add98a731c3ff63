"""One attention layer of RWKV-X as stages of compiled kernels."""

from dataclasses import dataclass
from typing import NamedTuple

from rwkv7.kernels.cpu.attention import RingArrays, attend
from rwkv7.kernels.cpu.buffers import Floats
from rwkv7.kernels.cpu.matmul import ADD, multiply
from rwkv7.kernels.cpu.norm import Sequences, norm_shift
from rwkv7.kernels.cpu.panels import Panels
from rwkv7.kernels.cpu.program import Launch, Stage
from rwkv7.model.backends.cpu.layer import LayerBuffers, LogArrays, PackedChannelMix
from rwkv7.model.layers.attention import AttentionState
from rwkv7.model.state import StatePool


class PackedAttention(NamedTuple):
    norm: Floats
    mixes: Floats  # one, of zeros
    qkv: list[Panels]
    window: int
    output: Panels

    def stages(self, act: LayerBuffers, ring: RingArrays, sequences: Sequences) -> list[Stage]:
        projected = (act.r, act.k, act.v)
        roundings: list[Launch] = []
        products: list[Launch] = []
        for matrix, out, rounded in zip(self.qkv, projected, act.rounded, strict=True):
            rounding, product = multiply(act.mixed[0], matrix, out, rounded)
            roundings += rounding
            products += product
        return [
            roundings,
            products,
            [attend(*projected, ring, self.window, sequences, act.y)],
            *multiply(act.y, self.output, act.x, act.rounded[0], ADD),
        ]


@dataclass(frozen=True)
class CompiledAttentionLayer:
    """The equations of `model/layers/attention.py`."""

    index: int  # as in `AttentionLayer`
    time_mix: PackedAttention
    channel_mix: PackedChannelMix

    def state(self, pool: StatePool) -> AttentionState:
        return AttentionState.of(pool, self.index)

    def stages(self, act: LayerBuffers, pool: StatePool, sequences: Sequences, log: LogArrays | None) -> list[Stage]:
        """With a `log`, return those of a verifying pass."""
        (time_shift, ring, channel_shift), attention = self.state(pool), self.time_mix
        time_log, channel_log = log.shifts[self.index] if log else (None, None)
        return [
            [norm_shift(act.x, attention.norm, attention.mixes, time_shift.numpy(), sequences, act.mixed, time_log)],
            *attention.stages(act, RingArrays(ring.keys.numpy(), ring.values.numpy()), sequences),
            *self.channel_mix.stages(act, channel_shift.numpy(), sequences, channel_log),
        ]
