"""A model's weights, in one naming and orientation whatever layout they were stored in."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from rwkv7.weights import layouts
from rwkv7.weights.config import check_config
from rwkv7.weights.errors import LoadError, cannot_read
from rwkv7.weights.folder import CONFIG, checkpoint_file
from rwkv7.weights.grouped_format import Grouped, GroupLayout
from rwkv7.weights.schema import stack_state, validate
from rwkv7.weights.shape import ModelShape
from rwkv7.weights.tensor_files import is_gguf, is_pickle, map_tensors
from rwkv7.weights.tokenizer import Tokenizer
from rwkv7.weights.tuned_format import STATE_NAME

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 2


class Checkpoint:
    """The sizes of a model, and its tensors on demand.

    `state` is a tuned state that was merged into the file, as fp32 (layers, heads, values, keys).
    `layouts` names the matrices that are stored quantised, which `grouped` hands over as they are.
    `title` is what the file calls the model, if anything.
    """

    def __init__(self, shape: ModelShape, read: Callable[[str], Tensor], state: Tensor | None = None) -> None:
        self.shape = shape
        self.state = state
        self.layouts: dict[str, GroupLayout] = {}
        self.title = ""
        self._read = read
        self._weights_read = 0
        self._reported = time.monotonic()

    def tensor(self, name: str) -> Tensor:
        """One tensor in its stored dtype, under the name and orientation of the original `.pth` layout.

        Per-channel vectors, `att.r_k` included, are flat. The result may be a strided view of a mapped file:
        copy it, and never write to it. A quantised tensor comes in float32.
        """
        tensor = self._read(name)
        self._report_progress(tensor.numel())
        return tensor

    def grouped(self, name: str) -> Grouped:
        """One of the matrices in `layouts`."""
        raise KeyError(name)

    def tokenizer(self) -> Tokenizer | None:
        """The vocabulary inside the file, if it has one."""
        return None

    def _report_progress(self, weights: int) -> None:
        if self._weights_read < self.shape.parameters and time.monotonic() - self._reported > _PROGRESS_SECONDS:
            log.info("Loading weights: %d%%", 100 * self._weights_read // self.shape.parameters)
            self._reported = time.monotonic()
        self._weights_read += weights


def open_checkpoint(path: Path) -> Checkpoint:
    """Map a checkpoint file, or the one in a folder, and check every tensor's name and shape."""
    try:
        file = checkpoint_file(path)
        if is_gguf(file):
            from rwkv7.weights.gguf import GgufCheckpoint  # slow to import, and other models do without it

            return GgufCheckpoint(file)
        stored = map_tensors(file)
        original = _in_original_layout(stored, file)
        shape, tensors = validate(original, str(file))
    except OSError as error:
        raise cannot_read(error.filename or path, error) from error
    if layouts.is_fla(stored) and shape.head_size != 64:
        log.warning(
            "%s has heads of %d, for which flash-linear-attention scales the group norm's epsilon. "
            "The official 64e-5 is used here, so results will differ slightly from that library's.",
            file,
            shape.head_size,
        )
    return Checkpoint(shape, tensors.__getitem__, stack_state(original, shape, str(file)))


def _in_original_layout(stored: dict[str, Tensor], file: Path) -> dict[str, Tensor]:
    tensors = layouts.strip_prefix(stored)
    if layouts.is_rwkv_rs(stored):
        check_config(file.with_name(CONFIG))
        return layouts.from_rwkv_rs(tensors)
    if layouts.is_fla(stored):
        check_config(file.with_name(CONFIG))
        return layouts.from_fla(tensors)
    if layouts.is_native(stored):
        check_config(file.with_name(CONFIG))
        return tensors
    return tensors if is_pickle(file) else _from_converted(tensors, file)


def _from_converted(tensors: dict[str, Tensor], file: Path) -> dict[str, Tensor]:
    """Undo the transpositions of the web-rwkv and Ai00 converters, which write fp16 under the original names."""
    state = {name: tensor for name, tensor in tensors.items() if STATE_NAME.fullmatch(name) and tensor.ndim == 3}
    if layouts.has_transposed_low_rank(tensors, str(file)):
        return layouts.transpose_low_rank(tensors) | {name: tensor.mT for name, tensor in state.items()}
    if any(tensor.dtype == torch.float16 for tensor in state.values()):
        raise LoadError(
            f"{file} has a tuned state merged in, and nothing shows whether its converter transposed that; "
            "use the model's .pth file."
        )
    return tensors
