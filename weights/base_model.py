"""Recording which weights a state was tuned for, and recognising them again.

A hash would change with the file's layout, precision or quantisation. The record is a small sample of the values,
compared with a tolerance.
"""

import json
from dataclasses import asdict, dataclass

import torch

from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.schema import tensor_shapes

# Quantisers keep these vectors in 16 bits or more.
_VECTORS = ("ln1.weight", "ln1.bias", "ln2.weight", "att.x_k", "ffn.x_k")
_VECTOR_VALUES = 32
_VECTOR_TOLERANCE = 2**-7  # for each value: twice the rounding error of bf16
_MATRIX = "att.key.weight"
_MATRIX_VALUES = 512
_MATRIX_TOLERANCE = 0.7  # for the whole sample: unrelated weights differ by about 1.4, four-bit ones by about 0.1


@dataclass(frozen=True)
class BaseModel:
    name: str
    samples: dict[str, list[float]]  # the first values of a few tensors, by tensor name

    @classmethod
    def of(cls, name: str, checkpoint: Checkpoint) -> "BaseModel":
        last = checkpoint.shape.layers - 1
        counts = {f"blocks.{layer}.{vector}": _VECTOR_VALUES for layer in (0, last // 2, last) for vector in _VECTORS}
        counts[f"blocks.{last}.{_MATRIX}"] = _MATRIX_VALUES
        return cls(name, {tensor: _sample(checkpoint, tensor, count).tolist() for tensor, count in counts.items()})

    @classmethod
    def from_json(cls, text: str | bytes) -> "BaseModel":
        """Raises ValueError if `text` is not a record."""
        try:
            record = json.loads(text)
            return cls(str(record["name"]), {name: list(map(float, row)) for name, row in record["samples"].items()})
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError("not a record of a base model") from error

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def matches(self, checkpoint: Checkpoint) -> bool:
        """Whether `checkpoint` holds these weights, in any precision."""
        known = tensor_shapes(checkpoint.shape)
        return all(name in known and self._agrees(name, checkpoint) for name in self.samples)

    def _agrees(self, name: str, checkpoint: Checkpoint) -> bool:
        recorded = torch.tensor(self.samples[name])
        found = _sample(checkpoint, name, len(recorded))
        if found.shape != recorded.shape:
            return False
        if name.endswith(_MATRIX):
            return bool((found - recorded).norm() <= _MATRIX_TOLERANCE * recorded.norm())
        return torch.allclose(found, recorded, rtol=_VECTOR_TOLERANCE, atol=1e-6)


def _sample(checkpoint: Checkpoint, name: str, count: int) -> torch.Tensor:
    return checkpoint.tensor(name).flatten()[:count].to("cpu", torch.float32)
