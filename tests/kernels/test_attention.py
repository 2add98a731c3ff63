"""Attention over a ring, against float64 attention over each sequence's whole history."""

from dataclasses import dataclass, field

import pytest
import torch
from rig import DEVICE, GPU, GPUS, error, identical, make_batch, needs_triton, normal, poisoned

from rwkv7.kernels.attention.attend import AttentionScratch, attend
from rwkv7.kernels.attention.common import AttentionInputs, Ring
from rwkv7.kernels.attention.reference import attend_reference
from rwkv7.kernels.batch import Capacity
from rwkv7.kernels.gpu import Gpu

LIMITS = {"reference": 0.002, "float16": 0.002, "int8": 0.02}
KERNELS = [pytest.param(name, marks=needs_triton) for name in ("float16", "int8")]
each_implementation = pytest.mark.parametrize("name", ["reference", *KERNELS])


def exact_attention(q, k, v, window, sinks):
    """For the last len(q) of the keys' positions."""
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    queries, keys = q.shape[1], k.shape[1]
    band = torch.ones(keys, keys, dtype=torch.bool, device=DEVICE).tril().triu(1 - window)[-queries:]
    weights = (q @ k.mT / q.shape[2] ** 0.5).exp() * band
    sink = 0 if sinks is None else sinks.double().exp()[:, None, None]
    return (weights @ v / (weights.sum(2, keepdim=True) + sink)).transpose(0, 1).flatten(1)


@dataclass
class Layer:
    """A ring, and beside it all that each slot has read."""

    name: str
    heads: int = 2
    key_heads: int = 1
    size: int = 64
    window: int = 40
    capacity: int = 40
    slots: int = 4
    sinks: torch.Tensor | None = None
    gpu: Gpu = GPU
    key_offset: float = 0.0
    histories: dict = field(default_factory=dict)

    def __post_init__(self):
        shape = (self.slots, self.key_heads, self.capacity, self.size)
        ends = torch.zeros(self.slots, self.capacity, dtype=torch.int32, device=DEVICE)
        self.ring = Ring(*(torch.zeros(shape, dtype=torch.float16, device=DEVICE) for _ in "kv"), ends)
        self.offsets = normal(self.key_heads, self.size, std=self.key_offset)

    def read(self, lengths, name=None, first_position=0):
        """Give each slot so many random tokens, and check their results."""
        name = name or self.name
        positions = [first_position + len(self.histories.get(slot, ())) for slot in lengths]
        batch, spans = make_batch(list(lengths.values()), list(lengths), positions, padding=1)
        rows = len(batch.slots)
        projected = normal(rows, (self.heads + 2 * self.key_heads + 1) * self.size)
        projected[-1] = torch.nan
        inputs, out = AttentionInputs.split(projected, self.heads, self.ring), poisoned(rows, self.heads * self.size)
        inputs.k.add_(self.offsets)
        if name == "reference":
            attend_reference(inputs, self.ring, batch, out, self.window, self.sinks)
        else:
            capacity = Capacity(rows, 0, 0, len(batch.chunk_rows))
            shape = (self.heads, self.key_heads, self.size)
            scratch = AttentionScratch.allocate(self.gpu, capacity, *shape, DEVICE, int8=name == "int8")
            attend(self.gpu, scratch, inputs, self.ring, batch, out, self.window, self.sinks)
        assert out[-1].isnan().all()
        for slot, span in zip(lengths, spans, strict=True):
            new = torch.stack([inputs.k[span], inputs.v[span]], 1)
            self.histories[slot] = torch.cat([self.histories.get(slot, new[:0]), new])
            expected = exact_attention(inputs.q[span], *self.histories[slot].unbind(1), self.window, self.sinks)
            assert error(out[span], expected) < LIMITS[name]


@each_implementation
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(("heads", "key_heads", "size", "sink"), [(2, 2, 64, False), (3, 1, 128, True)])
def test_ragged_batches_over_a_wrapped_ring(name, gpu, heads, key_heads, size, sink):
    layer = Layer(name, heads, key_heads, size, 100, 100, sinks=normal(heads) + 2 if sink else None, gpu=gpu)
    layer.read({3: 131, 0: 1, 2: 5})
    layer.read({0: 2, 3: 1, 2: 97})
    layer.read({2: 1, 3: 66})
    assert not any(tensor[1].any() for tensor in layer.ring)


@each_implementation
def test_a_prefill_longer_than_a_long_window(name):
    layer = Layer(name, heads=1, window=270, capacity=300)
    layer.read({1: 530})
    layer.read({1: 1})


@each_implementation
def test_many_decodes_are_not_split(name):
    layer = Layer(name, window=70, capacity=70, gpu=Gpu(1, GPU.shared_memory, has_hopper_features=False))
    layer.read({0: 80, 1: 2, 2: 69, 3: 70}, "reference")
    layer.read(dict.fromkeys(range(4), 1))


@each_implementation
@pytest.mark.parametrize("length", [1, 2])
def test_a_sequence_can_go_back_by_the_spare_capacity(name, length):
    layer = Layer(name, window=8, capacity=11)
    layer.read({0: 20})
    layer.histories[0] = layer.histories[0][:-3]
    layer.read({0: length})


@each_implementation
@pytest.mark.parametrize("length", [1, 3])
def test_entries_of_other_positions_are_ignored(name, length):
    layer = Layer(name)
    layer.read({0: 30})
    layer.histories.clear()
    layer.read({0: length}, first_position=2**24 + 5)


@each_implementation
def test_a_ring_without_ends_need_not_be_cleared(name):
    layer = Layer(name, window=64, capacity=128)
    layer.ring = Ring(layer.ring.keys.fill_(torch.nan), layer.ring.values.fill_(torch.nan))
    layer.read({0: 1, 1: 9, 2: 150})
    layer.read({0: 3, 1: 1, 2: 1})
    layer.read({2: 9})


@needs_triton
def test_int8_is_not_misled_by_an_offset_that_all_keys_share():
    layer = Layer("int8", key_offset=20.0, window=200, capacity=200)
    layer.read({0: 70, 1: 9})
    layer.read({0: 70})


@needs_triton
def test_the_kernels_leave_the_ring_as_the_reference_does():
    layers = [Layer(name, key_heads=2) for name in ("reference", "float16")]
    for layer in layers:
        torch.manual_seed(0)
        layer.read({0: 95, 2: 1})
        layer.read({0: 1, 2: 7})
    assert all(map(identical, layers[0].ring, layers[1].ring))


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_the_highest_slot_lies_past_32_bits(name):
    layer = Layer(name, heads=8, key_heads=8, window=6144, capacity=6144, slots=700)
    assert layer.ring.keys[:699].numel() > 2**31
    for length in (6144, 1, 300, 1):
        layer.read({699: length})
