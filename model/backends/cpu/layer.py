"""One RWKV-7 layer as stages of compiled kernels."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from rwkv7.kernels.cpu.buffers import Floats, activations
from rwkv7.kernels.cpu.matmul import ADD, RELU_SQUARED, SIGMOID, STORE, TANH, add_precisely, multiply, multiply_floats
from rwkv7.kernels.cpu.norm import Sequences, norm_shift
from rwkv7.kernels.cpu.panels import Panels
from rwkv7.kernels.cpu.program import Launch, Stage
from rwkv7.kernels.cpu.quantize_inputs import rounding_buffer
from rwkv7.kernels.cpu.sparse import ActiveInputs, add_sparse
from rwkv7.kernels.cpu.sparse_layout import Strips
from rwkv7.kernels.cpu.verify import wkv_verify
from rwkv7.kernels.cpu.wkv import InputArrays, WeightArrays, wkv
from rwkv7.model.layers.rwkv7 import MIXES, Rwkv7State
from rwkv7.model.state import StatePool
from rwkv7.weights.shape import ModelShape

LOW_RANK_ACTIVATIONS = {"w": TANH, "a": STORE, "v": STORE, "g": SIGMOID}


class LayerBuffers:
    """The buffers that all layers share, each (rows, columns) or a stack of such."""

    def __init__(self, shape: ModelShape, rows: int) -> None:
        self.x = activations(rows, shape.width)
        self.mixed = activations(6, rows, shape.width)
        self.rounded = [rounding_buffer(rows, shape.width) for _ in "rkv"]
        self.r, self.k, self.v, self.first_v, self.y = activations(5, rows, shape.width)
        self.inner = activations(4, rows, max(shape.ranks))
        self.gates = activations(4, rows, shape.width)
        self.hidden = activations(rows, shape.hidden)
        self.active = ActiveInputs.allocate(rows, shape.hidden)

    @property
    def nbytes(self) -> int:
        groups = [value if isinstance(value, list | tuple) else [value] for value in vars(self).values()]
        return sum(array.nbytes for group in groups for array in group)


class LogArrays(NamedTuple):
    """The memory of a `RowLog`."""

    shifts: Floats
    wkv: Floats


class PackedTimeMix(NamedTuple):
    norm: Floats
    mixes: Floats
    rkv: list[Panels]
    down: list[Panels]  # the first halves of the four low-rank projections
    up: list[Panels]
    wkv: WeightArrays
    output: Panels


class PackedChannelMix(NamedTuple):
    norm: Floats
    mixes: Floats
    key: Panels
    value: Strips

    def stages(self, act: LayerBuffers, shift: Floats, sequences: Sequences, log: Floats | None) -> list[Stage]:
        return [
            [norm_shift(act.x, self.norm, self.mixes, shift, sequences, act.mixed, log)],
            *multiply(act.mixed[0], self.key, act.hidden, act.rounded[0], RELU_SQUARED),
            *add_sparse(act.hidden, self.value, act.x, act.active),
        ]


@dataclass(frozen=True)
class CompiledLayer:
    """The equations of `model/layers/rwkv7.py`, in the order and the stages in which a CPU runs them."""

    index: int
    time_mix: PackedTimeMix
    channel_mix: PackedChannelMix

    def state(self, pool: StatePool) -> Rwkv7State:
        return Rwkv7State.of(pool, self.index)

    def stages(self, act: LayerBuffers, pool: StatePool, sequences: Sequences, log: LogArrays | None) -> list[Stage]:
        """With a `log`, return those of a verifying pass."""
        time_shift, state, channel_shift = (tensor.numpy() for tensor in self.state(pool))
        time_log, channel_log = log.shifts[self.index] if log else (None, None)
        return [
            [norm_shift(act.x, self.time_mix.norm, self.time_mix.mixes, time_shift, sequences, act.mixed, time_log)],
            *self._mix_time(act, state, sequences, log),
            *self.channel_mix.stages(act, channel_shift, sequences, channel_log),
        ]

    def _mix_time(
        self, act: LayerBuffers, state: NDArray[Any], sequences: Sequences, log: LogArrays | None
    ) -> list[Stage]:
        weights, is_first = self.time_mix, self.index == 0
        v = act.first_v if is_first else act.v  # the first layer's v is mixed with itself
        downs, ups = [], []
        for index, (name, activation) in enumerate(LOW_RANK_ACTIVATIONS.items()):
            mixed, inner = act.mixed[MIXES.index(name)], act.inner[index]
            downs.append(multiply_floats(mixed, weights.down[index], inner, activation))
            ups.append(multiply_floats(inner, weights.up[index], act.gates[index]))
        roundings: list[Launch] = []
        products: list[Launch] = []
        for index, out in enumerate((act.r, act.k, v)):
            rounding, product = multiply(act.mixed[index], weights.rkv[index], out, act.rounded[index])
            roundings += rounding
            products += product
        inputs = InputArrays(act.r, act.k, v, act.first_v, *act.gates)
        if log:
            recurrence = wkv_verify(inputs, weights.wkv, state, log.wkv[self.index], sequences, act.y)
        else:
            recurrence = wkv(inputs, weights.wkv, state, sequences, act.y)
        output = (act.y, weights.output, act.x, act.rounded[0])
        return [
            roundings + downs,
            ups + products,
            [recurrence],
            # In trained models, one channel of the first layer's y dwarfs the others.
            *(add_precisely(*output) if is_first else multiply(*output, ADD)),
        ]
