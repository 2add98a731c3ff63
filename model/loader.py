"""Building a network from a checkpoint, a layer at a time, so that memory never holds two copies of the model."""

from collections.abc import Callable
from typing import TypeVar

from rwkv7.kernels.norm.layer_norm import layer_norm_reference
from rwkv7.model.backends.base import Backend
from rwkv7.model.formats.base import Matrix
from rwkv7.model.formats.grouped import GroupedEmbedding
from rwkv7.model.layers.base import Layer
from rwkv7.model.memory import trim_heap
from rwkv7.model.network import Network
from rwkv7.model.reader import WeightReader
from rwkv7.model.weight_arena import WeightArena
from rwkv7.weights.checkpoint import Checkpoint

_EMBEDDING_SLICE = 4096  # rows normalised at a time, in fp32

T = TypeVar("T")


def load_network(checkpoint: Checkpoint, backend: Backend) -> Network:
    reader = WeightReader(checkpoint, backend.device, backend.format, backend.activation_dtype, backend.arrange)
    (embedding,) = _load_each(lambda _: backend.arrange(_load_embedding(reader)), 1, backend)
    (head,) = _load_each(lambda _: backend.linear(reader.matrix("head.weight")), 1, backend)
    layers = _load_layers(reader, backend)
    final_norm = reader.norm("ln_out")
    return Network(checkpoint.shape, backend, embedding, layers, final_norm, head, reader.fingerprint())


def _load_layers(reader: WeightReader, backend: Backend) -> list[Layer]:
    shape = reader.shape
    layers = _load_each(lambda index: backend.load_layer(reader, index), shape.layers, backend)
    attention = _load_each(lambda index: backend.load_attention_layer(reader, index), shape.attention_layers, backend)
    for index, layer in enumerate(attention):
        layers.insert((index + 1) * shape.layers // len(attention) + index, layer)
    return layers


def _load_each(load: Callable[[int], T], count: int, backend: Backend) -> list[T]:
    """Return `load(0)`, `load(1)` …, and give back the memory of each one's temporaries."""
    arena, loaded = WeightArena(backend.device, count), []
    for index in range(count):
        loaded.append(arena.adopt(load(index)) if backend.on_gpu else load(index))
        trim_heap()
    return loaded


def _load_embedding(reader: WeightReader) -> Matrix:
    first_norm = reader.norm("blocks.0.ln0")
    if grouped := reader.grouped("emb.weight"):
        return GroupedEmbedding(grouped.stored, grouped.layout, first_norm)
    table = reader.tensor("emb.weight")
    for rows in table.split(_EMBEDDING_SLICE):
        rows.copy_(layer_norm_reference(rows, first_norm))
    return reader.format.embedding(table, reader.shape)
