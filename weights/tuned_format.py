"""What a tuned state's file has to hold. These checks need no torch, so a web server's process can make them."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

from rwkv7.weights.base_model import BaseModelRecord
from rwkv7.weights.errors import LoadError
from rwkv7.weights.shape import ModelShape

log = logging.getLogger(__name__)

STATE_NAME = re.compile(r"(?:.*\.)?blocks\.([0-9]{1,9})\.att\.time_state")
# Other tools refuse a state with any key but its layers'. So the base model is recorded outside the tensors:
# under this name in safetensors' metadata, or as a member of a .pth file's ZIP archive.
BASE_MODEL = "rwkv7_base_model"

NO_STATE = "holds no blocks.N.att.time_state tensors; name a tuned state's file"
NOT_FINITE = "has a state with values that are not finite; its tuning diverged, so tune it again"


class _Shaped(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...


ShapedT = TypeVar("ShapedT", bound=_Shaped)


def layers_of(tensors: Mapping[str, ShapedT], shape: ModelShape, origin: str) -> list[ShapedT]:
    """Return a file's `time_state` tensors in the order of the layers. It must have none, or all in the right size."""
    layers = {int(match[1]): tensors[match.string] for match in map(STATE_NAME.fullmatch, tensors) if match}
    if not layers:
        return []
    if shape.attention_layers:
        raise LoadError(f"{origin} has a tuned state, which RWKV-X cannot start from; use a plain RWKV-7 model.")
    size = (shape.heads, shape.head_size, shape.head_size)
    if sorted(layers) != list(range(shape.layers)) or any(tuple(each.shape) != size for each in layers.values()):
        raise LoadError(
            f"{origin} has a state of {len(layers)} layers of {tuple(layers[min(layers)].shape)!s:.100}, and this "
            f"model needs {shape.layers} of {size}; use a state that was tuned for it."
        )
    return [layers[layer] for layer in range(shape.layers)]


def check_base_model(record: str | bytes, loaded: BaseModelRecord, origin: str, allow_mismatch: bool) -> None:
    """Refuse a state whose record is that of other weights than the loaded ones."""
    try:
        base = BaseModelRecord.from_json(record)
    except ValueError as error:
        raise LoadError(f"{origin} has a damaged record of its base model; copy it or tune it again.") from error
    if base.matches(loaded):
        return
    mismatch = f"{origin} was tuned for other weights, those of {base.name!r:.200}"
    if not allow_mismatch:
        raise LoadError(
            f"{mismatch}; load that model, tune the state again, "
            "or give --allow-state-mismatch (allow_state_mismatch=True in Python)."
        )
    log.warning("%s.", mismatch)
