"""Reading a checkpoint's tensors onto the device, in the model's format."""

import hashlib
from collections.abc import Callable

import torch
import torch.nn.functional as F

from rwkv7.kernels.norm.layer_norm import Norm
from rwkv7.model.formats.base import Format, Matrix
from rwkv7.model.formats.dense import DenseMatrix
from rwkv7.model.formats.grouped import GroupedMatrix
from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.schema import large_matrices

_CHECKSUM_BYTES = 2**15


class WeightReader:
    """Hands out copies of a checkpoint's tensors by name, and takes the model's fingerprint from them as they pass."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        format: Format,
        vector_dtype: torch.dtype,
        arrange: Callable[[Matrix], Matrix] = lambda matrix: matrix,
    ) -> None:
        """`arrange` gives a large matrix the layout of the backend's kernels."""
        self._arrange, self._tensor = arrange, format.tensors(checkpoint, device)
        self.shape, self.format = checkpoint.shape, format
        self._checkpoint, self._device, self._vector_dtype = checkpoint, device, vector_dtype
        self._checksums: dict[str, torch.Tensor] = {}
        self._layouts = {name: format.layout(name, size[1]) for name, size in large_matrices(self.shape).items()}
        # The first layer has no value residual, whether or not its file stores one.
        width = self.shape.width
        self._absent = {"blocks.0.att.v0": (width,), "blocks.0.att.v1": (width, 1), "blocks.0.att.v2": (1, width)}

    def matrix(self, name: str, outputs: int = 0, inputs: int = 0) -> Matrix:
        """Return a large matrix in the model's format, padded to at least that many outputs and inputs."""
        if grouped := self.grouped(name):
            return self._arrange(grouped.padded(outputs, inputs))
        return self._arrange(self.format.matrix(pad(self.tensor(name), outputs, inputs)))

    def grouped(self, name: str) -> GroupedMatrix | None:
        """Return a large matrix if the format groups it: as the checkpoint has it, or else quantised here."""
        layout, stored_layout = self._layouts[name], self._checkpoint.layouts.get(name)
        if layout is None:
            return None
        if stored_layout is None:
            return GroupedMatrix.quantize(DenseMatrix(self.tensor(name)), layout, self._device)
        stored = GroupedMatrix.from_numpy(self._checkpoint.grouped(name), stored_layout, self._device)
        self._checksums[name] = torch.cat([_checksums(tensor) for tensor in stored.stored.tensors()])
        return stored if layout == stored_layout else GroupedMatrix.quantize(stored, layout, self._device)

    def tensor(self, name: str) -> torch.Tensor:
        """Return a matrix that is not quantised."""
        return self._read(name, self.format.dense_dtype)

    def vector(self, name: str) -> torch.Tensor:
        return self._read(name, self._vector_dtype)

    def norm(self, name: str) -> Norm:
        return Norm(self.vector(f"{name}.weight"), self.vector(f"{name}.bias"))

    def fingerprint(self) -> str:
        """Return a hash of all that was read, and of its format. Neither the device nor the backend changes it."""
        torch.cuda.empty_cache()  # or these few megabytes would hold on to a large block
        checksums = torch.cat([self._checksums[name] for name in sorted(self._checksums)])
        digest = hashlib.sha256(checksums.cpu().numpy().data)
        if self.format.is_quantized:
            digest.update(self.format.name.encode())
        if self.shape.attention_layers:  # another window leads to other states
            digest.update(f"window {self.shape.window}".encode())
        return digest.hexdigest()[:32]

    def _read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        stored = torch.zeros(self._absent[name]) if name in self._absent else self._tensor(name)
        # Moved first, because a GPU converts far faster than the host.
        tensor = stored.to(self._device).to(dtype, copy=True, memory_format=torch.contiguous_format)
        self._checksums[name] = _checksums(tensor.to(self.format.dense_dtype))
        return tensor


def pad(matrix: torch.Tensor, rows: int = 0, columns: int = 0) -> torch.Tensor:
    """Add zeros up to at least that size. They change no result, and let the kernels work in whole tiles."""
    more_rows, more_columns = max(rows - matrix.shape[0], 0), max(columns - matrix.shape[1], 0)
    if more_rows or more_columns:
        matrix = F.pad(matrix, (0, more_columns, 0, more_rows))
    return matrix.contiguous()


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _checksums(tensor: torch.Tensor) -> torch.Tensor:
    """Return integer sums, which every device gets alike at the speed of its memory. Hashing 15 GB takes 10 s."""
    data = tensor.flatten().view(torch.uint8)
    whole = len(data) // _CHECKSUM_BYTES * _CHECKSUM_BYTES
    parts = data[:whole], F.pad(data[whole:], (0, _CHECKSUM_BYTES - (len(data) - whole)))
    return torch.cat([part.view(torch.int64).view(-1, _CHECKSUM_BYTES // 8).sum(1) for part in parts])
