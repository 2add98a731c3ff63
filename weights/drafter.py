"""A drafter's files: `mtp.json`, which says what model it is for, and the tensors in `mtp.safetensors`."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from rwkv7.weights.errors import LoadError, brief, cannot_read
from rwkv7.weights.shape import ModelShape
from rwkv7.weights.sidecar_files import read_json
from rwkv7.weights.synthetic import random_checkpoint
from rwkv7.weights.tensor_files import map_tensors

CONFIG_NAME, TENSORS_NAME = "mtp.json", "mtp.safetensors"
DEPTHS = 8  # that a drafter has a vector for
GUESSED_TOKENS = 16384  # the commonest. Reading the whole head for every guess would cost more than rare tokens gain.

_LONGEST_WINDOW = 2**15
_NORMS = ("lh", "lhd", "le", "blk.ln0", "blk.ln1", "blk.ln2", "lo")
_NORM_EPSILON = 1e-5  # of the kernels' layer norms
# What tells two releases of one size apart in their names: the generation, and the date.
_RELEASE_MARKS = (r"(?<![a-z])(?:world|g[01][a-z]?\d?)(?![a-z])", r"(?<!\d)20\d{6}(?!\d)")


@dataclass(frozen=True)
class DrafterConfig:
    base_model: str
    layers: int  # of the base model
    width: int
    taps: tuple[int, ...]  # the base model's layers whose outputs it reads
    window: int = 512
    rotated: int = 32  # channels of each head
    rotary_theta: float = 1e6
    rms_epsilon: float = 1e-6

    @classmethod
    def read(cls, file: Path) -> Self:
        content = read_json(file)
        try:
            config = cls._parse(content["meta"])
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = f"no {error}" if isinstance(error, KeyError) else brief(error)
            raise LoadError(f"{file} does not describe a drafter ({cause}); use the published file.") from error
        return config

    @classmethod
    def _parse(cls, meta: dict[str, Any]) -> Self:
        if meta["version"] != 1:
            raise ValueError(f"its version is {meta['version']!r}, and only 1 is known")
        if float(meta.get("ln_eps", _NORM_EPSILON)) != _NORM_EPSILON:
            raise ValueError(f"its ln_eps is {meta['ln_eps']}, and only {_NORM_EPSILON} is supported")
        attention = meta.get("attn") or {}
        config = cls(
            base_model=str(meta["base_model"]),
            layers=int(meta["n_layer"]),
            width=int(meta["n_embd"]),
            taps=tuple(map(int, meta["fuse_layers"])),
            window=int(meta.get("window") or meta.get("ctx") or cls.window),
            rotated=int(attention.get("rope_dim", cls.rotated)),
            rotary_theta=float(attention.get("rope_theta", cls.rotary_theta)),
            rms_epsilon=float(meta.get("rms_eps", cls.rms_epsilon)),
        )
        if not config.taps or not all(0 <= tap < config.layers for tap in config.taps):
            raise ValueError(f"fuse_layers must be among its model's {config.layers} layers")
        if not 0 < config.window <= _LONGEST_WINDOW:
            raise ValueError(f"the window must be from 1 to {_LONGEST_WINDOW}")
        return config

    def fits(self, shape: ModelShape, model_name: str) -> bool:
        """Return whether it may be for this model. Nothing but their names tells releases of one size apart."""
        if (self.layers, self.width) != (shape.layers, shape.width):
            return False
        for mark in _RELEASE_MARKS:
            own, other = (re.findall(mark, name.lower()) for name in (self.base_model, model_name))
            if own and other and own[-1] != other[-1]:
                return False
        return True


class DrafterShape(NamedTuple):
    heads: int
    key_heads: int
    head_size: int
    hidden: int


@dataclass(frozen=True)
class DrafterSource:
    config: DrafterConfig
    shape: DrafterShape
    vocabulary: Tensor  # the tokens that it may guess
    tensor: Callable[[str], Tensor]  # by its published name. Copy it, and never write to it.

    @property
    def taps(self) -> tuple[int, ...]:
        return self.config.taps

    @property
    def parameters(self) -> int:
        """The number of its weights, with its rows of the base model's head."""
        own = sum(map(math.prod, _tensor_shapes(self.config, self.shape).values()))
        return own + len(self.vocabulary) * self.config.width


def read_drafter(folder: Path, config: DrafterConfig, vocab: int) -> DrafterSource:
    """Map the tensors, and check their names and shapes. `vocab` is the base model's."""
    file = folder / TENSORS_NAME
    try:
        tensors = map_tensors(file)
    except OSError as error:
        raise cannot_read(file, error) from error
    try:
        shape = _check_shapes(tensors, config)
        vocabulary = tensors["draft_vocab"].flatten()[:GUESSED_TOKENS].long()
        if not len(vocabulary) or vocabulary.min() < 0 or vocabulary.max() >= vocab:
            raise ValueError(f"draft_vocab is not among the model's {vocab} tokens")
    except (KeyError, ValueError) as error:
        cause = f"no tensor {error}" if isinstance(error, KeyError) else error
        raise LoadError(f"{file} is not the drafter that {CONFIG_NAME} describes ({cause}).") from error
    return DrafterSource(config, shape, vocabulary, tensors.__getitem__)


def synthetic_drafter(model: ModelShape, device: str) -> DrafterSource:
    """Return random weights of the published drafters' size, for timing. The channel mix is as sparse as a real one."""
    taps = (3 * model.layers // 10, 3 * model.layers // 5)
    config, shape = DrafterConfig("synthetic", model.layers, model.width, taps), DrafterShape(16, 4, 128, model.hidden)
    sizes = _tensor_shapes(config, shape)

    def tensor(name: str) -> Tensor:
        size = sizes[name]
        if name.startswith(("blk.ln2.", "blk.ffn.")):
            return random_checkpoint(replace(model, layers=1), device).tensor(name.replace("blk", "blocks.0"))
        generator = torch.Generator(device).manual_seed(list(sizes).index(name))
        noise = torch.randn(size, generator=generator, device=device).mul_(size[-1] ** -0.5)
        return noise + 1 if len(size) == 1 and name.endswith(".weight") else noise

    return DrafterSource(config, shape, torch.arange(min(model.vocab, GUESSED_TOKENS)), tensor)


def _check_shapes(tensors: Mapping[str, Tensor], config: DrafterConfig) -> DrafterShape:
    size = max(tensors["attn.q_norm.weight"].numel(), 1)
    queries, keys, hidden = (tensors[f"{name}.weight"].numel() for name in ("attn.q", "attn.k", "blk.ffn.key"))
    shape = DrafterShape(queries // config.width // size, keys // config.width // size, size, hidden // config.width)
    for name, expected in _tensor_shapes(config, shape).items():
        if tensors[name].shape != expected:
            raise ValueError(f"{name} has the shape {tuple(tensors[name].shape)}")
    if 0 in shape or shape.heads % shape.key_heads:
        raise ValueError(f"{shape.heads} query heads cannot share {shape.key_heads} key heads")
    if config.rotated not in range(0, size + 1, 2):
        raise ValueError(f"heads of {size} cannot rotate {config.rotated} channels")
    return shape


def _tensor_shapes(config: DrafterConfig, shape: DrafterShape) -> dict[str, tuple[int, ...]]:
    width, queries, keys = config.width, shape.heads * shape.head_size, shape.key_heads * shape.head_size
    norms = [*_NORMS, *(f"lf.{index}" for index in range(len(config.taps)))]
    return {
        **{f"{norm}.{part}": (width,) for norm in norms for part in ("weight", "bias")},
        "fproj.weight": (width, (1 + len(config.taps)) * width),
        "proj.weight": (width, 2 * width),
        "dep": (DEPTHS, width),
        **{f"attn.{name}.weight": (queries, width) for name in "qg"},
        **{f"attn.{name}.weight": (keys, width) for name in "kv"},
        **{f"attn.{name}_norm.weight": (shape.head_size,) for name in "qk"},
        "attn.o.weight": (width, queries),
        "blk.ffn.x_k": (1, 1, width),
        "blk.ffn.key.weight": (shape.hidden, width),
        "blk.ffn.value.weight": (width, shape.hidden),
    }
