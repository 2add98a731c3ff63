"""Recording which weights a state was tuned for, and recognising them again.

A hash would change with the file's layout, precision or quantisation. The record is a small sample of the values,
compared with a tolerance.
"""

import json
import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a web server's process compares records, and does without torch
    from rwkv7.weights.checkpoint import Checkpoint

# Quantisers keep these vectors in 16 bits or more.
_VECTORS = ("ln1.weight", "ln1.bias", "ln2.weight", "att.x_k", "ffn.x_k")
_VECTOR_VALUES = 32
_VECTOR_TOLERANCE = 2**-7  # for each value: twice the rounding error of bf16
_MATRIX = "att.key.weight"
_MATRIX_VALUES = 512
_MATRIX_TOLERANCE = 0.7  # for the whole sample: unrelated weights differ by about 1.4, four-bit ones by about 0.1


@dataclass(frozen=True)
class BaseModelRecord:
    name: str
    samples: dict[str, list[float]]  # the first values of a few tensors, by tensor name

    @classmethod
    def of(cls, name: str, checkpoint: "Checkpoint") -> "BaseModelRecord":
        last = checkpoint.shape.layers - 1
        counts = {f"blocks.{layer}.{vector}": _VECTOR_VALUES for layer in (0, last // 2, last) for vector in _VECTORS}
        counts[f"blocks.{last}.{_MATRIX}"] = _MATRIX_VALUES
        return cls(name, {tensor: _sample(checkpoint, tensor, count) for tensor, count in counts.items()})

    @classmethod
    def from_json(cls, text: str | bytes) -> "BaseModelRecord":
        """Parse what `to_json` wrote. Raises ValueError if `text` is not a record."""
        try:
            record = json.loads(text)
            return cls(str(record["name"]), {name: list(map(float, row)) for name, row in record["samples"].items()})
        except (KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise ValueError("not a record of a base model") from error

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def matches(self, other: "BaseModelRecord") -> bool:
        """Whether both are records of the same weights, in any precision."""
        return all(_agrees(name, recorded, other.samples.get(name, [])) for name, recorded in self.samples.items())


def _agrees(name: str, recorded: list[float], found: list[float]) -> bool:
    if len(found) != len(recorded):
        return False
    if name.endswith(_MATRIX):
        return math.dist(found, recorded) <= _MATRIX_TOLERANCE * math.hypot(*recorded)
    return all(abs(a - b) <= 1e-6 + _VECTOR_TOLERANCE * abs(b) for a, b in zip(found, recorded, strict=True))


def _sample(checkpoint: "Checkpoint", name: str, count: int) -> list[float]:
    return checkpoint.tensor(name).flatten()[:count].float().tolist()
