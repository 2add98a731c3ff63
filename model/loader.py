"""Building a network from a checkpoint, a layer at a time, so that memory never holds two copies of the model."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F

from rwkv7.kernels.expand import Expansion
from rwkv7.kernels.norm import Norm, layer_norm_plain
from rwkv7.kernels.norm_shift import Shift
from rwkv7.kernels.projection import LINEAR, RELU_SQUARED, SIGMOID, TANH, Part, Projection
from rwkv7.kernels.quantized import Quantized
from rwkv7.kernels.squares import measure_key
from rwkv7.kernels.tiled import Tiled, Weight
from rwkv7.kernels.wkv import WkvWeights
from rwkv7.model.block import Block
from rwkv7.model.memory import trim_heap
from rwkv7.model.network import Network
from rwkv7.model.packing import load_packed
from rwkv7.model.placement import Placement
from rwkv7.model.quantization import quantize_embedding
from rwkv7.model.workspace import padded_hidden, padded_ranks
from rwkv7.weights.checkpoint import Checkpoint

_MIXES = "rkvwag"
_LOW_RANK = {"w": TANH, "a": LINEAR, "v": LINEAR, "g": SIGMOID}  # in the order of `Ranks`
_WKV_WEIGHTS = ("w0", "a0", "v0", "k_k", "k_a", "r_k", "ln_x.weight", "ln_x.bias")
_EMBEDDING_SLICE = 4096  # rows normalised at a time, in fp32
_SUMMED = 2**15  # bytes to a checksum

T = TypeVar("T")


def load_network(checkpoint: Checkpoint, placement: Placement) -> Network:
    read = _Reader(checkpoint, placement)
    ((embedding, head),) = _load_each(lambda _: _load_ends(read), 1, placement)
    blocks = _load_each(partial(_load_block, read), checkpoint.shape.layers, placement)
    final_norm = read.norm("ln_out")
    return Network(checkpoint.shape, placement, embedding, blocks, final_norm, head, read.checksums())


def _load_each(load: Callable[[int], T], count: int, placement: Placement) -> list[T]:
    def load_and_trim(index: int) -> T:
        loaded = load(index)
        trim_heap()
        return loaded

    if placement.on_gpu or placement.card:
        return load_packed(load_and_trim, count, placement.device)
    return [load_and_trim(index) for index in range(count)]


def _load_ends(read: "_Reader") -> tuple[torch.Tensor | Quantized, Projection]:
    embedding = _load_embedding(read)
    return embedding, _large_projection(read.placement, read.matrix("head.weight"), [Part(read.shape.vocab)])


def _load_embedding(read: "_Reader") -> torch.Tensor | Quantized:
    embedding, first_norm = read.matrix("emb.weight"), read.norm("blocks.0.ln0")
    for rows in embedding.split(_EMBEDDING_SLICE):
        rows.copy_(layer_norm_plain(rows, first_norm))
    return quantize_embedding(embedding, read.shape.head_size) if read.placement.quantization else embedding


def _load_block(read: "_Reader", layer: int) -> Block:
    block, att, ffn = f"blocks.{layer}", f"blocks.{layer}.att", f"blocks.{layer}.ffn"
    width, ranks, placement = read.shape.width, padded_ranks(read.shape), read.placement

    parts = [Part(width, source) for source in range(3)]
    inward = [read.matrix(f"{att}.{name}.weight") for name in ("receptance", "key", "value")]
    outward = []
    for (name, activation), rank in zip(_LOW_RANK.items(), ranks, strict=True):
        parts.append(Part(rank, _MIXES.index(name), activation))
        inward.append(_pad(read.matrix(f"{att}.{name}1").T, rank))
        outward.append(_pad(read.matrix(f"{att}.{name}2"), rank))
    low_rank, expansion = None, Expansion(torch.cat(outward).T.contiguous(), ranks)
    if placement.quantization or placement.tiles:
        low_rank, inward, parts = Projection(torch.cat(inward[3:]), tuple(parts[3:])), inward[:3], parts[:3]
        if placement.tiles:
            low_rank = _tiled(low_rank)
            expansion = Expansion(Tiled(expansion.weight, bounds=expansion.bounds()), ranks)

    vectors: list[Any] = [read.vector(f"{att}.{name}") for name in _WKV_WEIGHTS]
    projection = _large_projection(placement, torch.cat(inward), parts)
    del inward  # a card that just holds the model has little room for the channel mix's temporaries
    key, value, key_columns = _load_channel_mix(read, ffn)
    return Block(
        is_first=layer == 0,
        time_shift=Shift(read.norm(f"{block}.ln1"), torch.stack([read.vector(f"{att}.x_{name}") for name in _MIXES])),
        projection=projection,
        low_rank=low_rank,
        expansion=expansion,
        wkv=WkvWeights(*vectors),
        output=_last_matrix(placement, read.matrix(f"{att}.output.weight"), by_inputs=False),
        channel_shift=Shift(read.norm(f"{block}.ln2"), read.vector(f"{ffn}.x_k")[None]),
        key=key,
        value=value,
        key_columns=key_columns,
    )


def _load_channel_mix(read: "_Reader", ffn: str) -> tuple[Projection, Weight, torch.Tensor | None]:
    placement, mode, hidden = read.placement, read.placement.quantization, padded_hidden(read.shape)
    parts = [Part(hidden, 0, RELU_SQUARED)]

    def read_key() -> torch.Tensor:
        return _pad(read.matrix(f"{ffn}.key.weight"), hidden)

    def read_value() -> torch.Tensor:
        return _pad(read.matrix(f"{ffn}.value.weight").T, hidden).T

    if not (mode and mode.narrows_hidden):
        projection = _large_projection(placement, read_key(), parts)
        return projection, _last_matrix(placement, read_value(), by_inputs=True), None

    matrix = read_key()
    key, (columns, divisors) = mode.apply(matrix), measure_key(matrix)
    del matrix
    key.scales.div_(divisors[:, None])
    # relu(d · z)² = d² · relu(z)². FP8 tensor cores cannot read the layout in which zeros are skipped.
    return Projection(key, tuple(parts)), mode.apply(read_value().contiguous(), divisors.square()).T, columns


def _large_projection(placement: Placement, matrix: torch.Tensor, parts: list[Part]) -> Projection:
    projection = Projection(placement.quantization.apply(matrix) if placement.quantization else matrix, tuple(parts))
    return _tiled(projection) if placement.tiles else projection


def _tiled(projection: Projection) -> Projection:
    return projection._replace(weight=Tiled(projection.weight, [(part.size, part.source) for part in projection.parts]))


def _last_matrix(placement: Placement, matrix: torch.Tensor, *, by_inputs: bool) -> Weight:
    """From (width, inputs) to what `accumulate` takes. `by_inputs` keeps each input's weights together."""
    matrix = matrix.T.contiguous().T if by_inputs else matrix.contiguous()
    weight = placement.quantization.apply(matrix) if placement.quantization else matrix
    return Tiled(weight) if placement.tiles else weight.T


def _pad(matrix: torch.Tensor, rows: int) -> torch.Tensor:
    """Rows of zeros change no result, and let the kernels work in whole tiles."""
    return (matrix if len(matrix) == rows else F.pad(matrix, (0, 0, 0, rows - len(matrix)))).contiguous()


class _Reader:
    """Hands out the network's own copies of a checkpoint's tensors."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self.shape = checkpoint.shape
        self._checkpoint = checkpoint
        self.placement = placement
        self._sums: dict[str, torch.Tensor] = {}
        # The first layer has no value residual, whether or not its file stores one.
        width = self.shape.width
        self._absent = {"blocks.0.att.v0": (width,), "blocks.0.att.v1": (width, 1), "blocks.0.att.v2": (1, width)}

    def matrix(self, name: str) -> torch.Tensor:
        return self._read(name, self.placement.weight_dtype)

    def vector(self, name: str) -> torch.Tensor:
        return self._read(name, self.placement.activation_dtype)

    def norm(self, name: str) -> Norm:
        return Norm(self.vector(f"{name}.weight"), self.vector(f"{name}.bias"))

    def checksums(self) -> torch.Tensor:
        torch.cuda.empty_cache()  # or these few megabytes would hold on to a large block
        return torch.cat([self._sums[name] for name in sorted(self._sums)])

    def _read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        stored = torch.zeros(self._absent[name]) if name in self._absent else self._checkpoint.tensor(name)
        # Moved first, because a GPU converts far faster than the host.
        tensor = stored.to(self.placement.device).to(dtype, copy=True, memory_format=torch.contiguous_format)
        self._sums[name] = _checksums(tensor.to(self.placement.weight_dtype))
        return tensor


def _checksums(tensor: torch.Tensor) -> torch.Tensor:
    """Integer sums, which every device gets alike at the speed of its memory. Hashing 15 GB would take ten seconds."""
    data = tensor.flatten().view(torch.uint8)
    whole = len(data) // _SUMMED * _SUMMED
    parts = data[:whole], F.pad(data[whole:], (0, _SUMMED - (len(data) - whole)))
    return torch.cat([part.view(torch.int64).view(-1, _SUMMED // 8).sum(1) for part in parts])
