"""From `--dtype` and `--quantize` to a format."""

import torch

from rwkv7.kernels.quant.eight_bit import FP8
from rwkv7.model.formats.base import Format
from rwkv7.model.formats.dense import FLOAT16, FLOAT32
from rwkv7.model.formats.eight_bit import EIGHT_BIT_FORMATS
from rwkv7.weights.errors import LoadError

QUANTIZED_FORMATS: dict[str, Format] = {format.name: format for format in EIGHT_BIT_FORMATS}
_DTYPES = {"float16": torch.float16, "float32": torch.float32}


def choose_dtype(name: str | None) -> torch.dtype | None:
    if name is not None and name not in _DTYPES:
        raise LoadError(f"Unknown dtype {name!r}: use float16 or float32.")
    return _DTYPES[name] if name else None


def choose_format(dtype: str | None, quantize: str | None, device: torch.device) -> Format:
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


def _check_fp8(device: torch.device) -> None:
    if device.type == "cpu":
        raise LoadError("fp8 needs a GPU with FP8 tensor cores. On a CPU, use int8.")
    if torch.cuda.get_device_capability(device) < (8, 9):
        gpu = torch.cuda.get_device_name(device)
        raise LoadError(f"fp8 needs FP8 tensor cores (compute capability 8.9 or later), which {gpu} lacks: use w8a8.")
