"""The published models: their shapes, and how the G1 releases are named."""

import re
from collections.abc import Iterable
from dataclasses import replace

from rwkv7.weights.shape import ModelShape, Ranks

G1_REPOSITORY = "BlinkDL/rwkv7-g1"


def _published(layers: int, width: int, ranks: Ranks) -> ModelShape:
    return ModelShape(layers=layers, width=width, head_size=64, hidden=4 * width, vocab=65536, ranks=ranks)


SIZES = {
    "0.1B": _published(12, 768, Ranks(64, 64, 32, 128)),
    "0.4B": _published(24, 1024, Ranks(64, 64, 32, 128)),
    "1.5B": _published(24, 2048, Ranks(96, 96, 64, 256)),
    "2.9B": _published(32, 2560, Ranks(96, 96, 64, 320)),
    "7.2B": _published(32, 4096, Ranks(128, 128, 96, 480)),
    "13.3B": _published(61, 4096, Ranks(192, 192, 128, 384)),
}
RWKV_X_SIZES = {
    "X-0.2B": replace(SIZES["0.1B"], attention_layers=4),
    "X-3.6B": replace(SIZES["2.9B"], attention_layers=8),
}


def newest_release(names: Iterable[str], size: str) -> str | None:
    """The latest G1 checkpoint of a size among file names such as rwkv7-g1d-0.4b-20260210-ctx8192.pth."""
    pattern = re.compile(rf"rwkv7-g1\w*-{re.escape(size)}-(\d{{8}})-ctx\d+\.pth", re.IGNORECASE)
    dated = [(match[1], match.string) for match in map(pattern.fullmatch, names) if match]
    return max(dated)[1] if dated else None
