"""From `--dtype`, `--quantize` and the checkpoint to a format."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from statistics import mode

import torch

from rwkv7.kernels.quant.eight_bit import FP8
from rwkv7.model.formats.base import Format
from rwkv7.model.formats.dense import FLOAT16, FLOAT32
from rwkv7.model.formats.eight_bit import EIGHT_BIT_FORMATS
from rwkv7.model.formats.grouped import GROUPED_FORMATS, GroupedFormat
from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.errors import LoadError
from rwkv7.weights.grouped_format import GroupLayout
from rwkv7.weights.schema import large_matrices

log = logging.getLogger(__name__)

QUANTIZED_FORMATS: dict[str, Format] = {format.name: format for format in (*EIGHT_BIT_FORMATS, *GROUPED_FORMATS)}
_DTYPES = {"float16": torch.float16, "float32": torch.float32}
_FOUR_BIT_BYTES = 5 / 8  # for each weight, with its share of the scales: Q4_1 takes the most
_SMALL_MODEL = 5e9  # parameters: between 2.9B, and 7.2B, which four bits are published to cost little


def choose_dtype(name: str | None) -> torch.dtype | None:
    if name is not None and name not in _DTYPES:
        raise LoadError(f"Unknown dtype {name!r}: use float16 or float32.")
    return _DTYPES[name] if name else None


def choose_format(dtype: str | None, quantize: str | None, device: torch.device) -> Format:
    """Check the options, before any download. `format_for` then fits the result to the checkpoint."""
    dense = FLOAT32 if choose_dtype(dtype) == torch.float32 else FLOAT16
    if quantize is None:
        return dense
    if quantize not in QUANTIZED_FORMATS:
        *others, last = QUANTIZED_FORMATS
        raise LoadError(f"Unknown quantization {quantize!r}: use {', '.join(others)} or {last}.")
    format = QUANTIZED_FORMATS[quantize]
    if format.input_dtype == FP8:
        _check_fp8(device)
    if dense is FLOAT32:
        raise LoadError("A quantized model keeps its other matrices in float16: drop the dtype, or the quantization.")
    return format


def format_for(checkpoint: Checkpoint, chosen: Format) -> Format:
    """Keep a quantised checkpoint's own layouts, unless `--quantize` asks for fewer bits or for an eight-bit mode."""
    stored = checkpoint.layouts
    if not stored:
        return chosen
    if isinstance(chosen, GroupedFormat):
        narrowed, sizes = replace(chosen, stored=stored), large_matrices(checkpoint.shape)
        if any(narrowed.layout(name, inputs) != stored.get(name) for name, (_, inputs) in sizes.items()):
            return narrowed
    elif chosen.is_quantized:
        return chosen
    usual = mode(stored.values())
    return GroupedFormat(f"{usual.bits}-bit GGUF", usual.bytes_per_weight, chosen.dense_dtype, stored=stored)


def widest_first(stored: Mapping[str, GroupLayout]) -> list[Format]:
    """Return the modes that run on any device, as they would hold a checkpoint that has these layouts."""
    return [FLOAT16, QUANTIZED_FORMATS["int8"], *(replace(format, stored=stored) for format in GROUPED_FORMATS)]


def warn_of_losses(checkpoint: Checkpoint, format: Format, quantize: str | None) -> None:
    """Say where a format costs more accuracy than its user may expect."""
    if quantize and format.name != quantize:
        log.warning("The file has no more bits than %s anywhere, so its weights are kept as they are.", quantize)
    elif quantize and checkpoint.layouts:
        log.warning(
            "The file is quantized already, and %s rounds its weights a second time. "
            "For better accuracy, leave the quantization out, or start from an unquantized file.",
            quantize,
        )
    sizes = [format.bytes_per_weight]
    if checkpoint.layouts:  # widening a file's weights brings back nothing that it lost
        sizes.append(mode(checkpoint.layouts.values()).bytes_per_weight)
    if min(sizes) <= _FOUR_BIT_BYTES and checkpoint.shape.parameters < _SMALL_MODEL:
        log.warning(
            "Four-bit weights cost a model this small much of its reasoning: in published tests, they halve 1.5B's "
            "score in mathematics. Below 7.2B, prefer six or eight bits (a Q6_K or Q8_0 file, or int6 or int8)."
        )


def _check_fp8(device: torch.device) -> None:
    if device.type == "cpu":
        raise LoadError("fp8 needs a GPU with FP8 tensor cores. On a CPU, use int8.")
    if torch.cuda.get_device_capability(device) < (8, 9):
        gpu = torch.cuda.get_device_name(device)
        raise LoadError(f"fp8 needs FP8 tensor cores (compute capability 8.9 or later), which {gpu} lacks: use w8a8.")
