"""The tensors that an RWKV-7 or RWKV-X model has, and the check that a file holds exactly those."""

import re
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from rwkv7.weights.errors import LoadError, some
from rwkv7.weights.shape import ATTENTION_HEAD_SIZE, ModelShape, Ranks
from rwkv7.weights.tuned_format import NOT_FINITE, STATE_NAME, layers_of

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_LAYER_NUMBER = re.compile(r"blocks\.(\d+)\.")
_ATTENTION_LAYER_NUMBER = re.compile(r"moba\.(\d+)\.")  # "mixture of block attention"
# Layer 0 is the source of the value residual and never mixes it in. Some files carry these all the same.
UNUSED = frozenset(f"blocks.0.att.v{i}" for i in range(3))
# Other networks, by a tensor name that gives each away. The first match counts.
RELATIVES = {
    r"\.qkv\.": "an RWKV-7b model, with softmax attention",
    r"\.ffn\.s_emb": "an RWKV-7a model, with DeepEmbed",
    r"\.time_maa_|\.x_proj\.": "an RWKV-6 model",
    r"\.time_faaaa": "an RWKV-5 model",
    r"\.time_mix_k": "an RWKV-4 or RWKV-5 model",
}


def tensor_shapes(shape: ModelShape) -> dict[str, tuple[int, ...]]:
    """Every tensor's canonical name and shape."""
    width = shape.width
    # An attention layer has only the tensors that both kinds of layer have.
    common: dict[str, tuple[int, ...]] = {}
    common |= dict.fromkeys(("ln1.weight", "ln1.bias", "ln2.weight", "ln2.bias", "ffn.x_k"), (width,))
    common |= {f"att.{m}.weight": (width, width) for m in ("receptance", "key", "value", "output")}
    common |= {"ffn.key.weight": (shape.hidden, width), "ffn.value.weight": (width, shape.hidden)}

    vectors = [f"att.x_{c}" for c in "rwkvag"]
    vectors += ["att.w0", "att.a0", "att.v0", "att.k_k", "att.k_a", "att.r_k", "att.ln_x.weight", "att.ln_x.bias"]
    block = common | dict.fromkeys(vectors, (width,))
    for c, rank in zip("wavg", shape.ranks, strict=True):
        block |= {f"att.{c}1": (width, rank), f"att.{c}2": (rank, width)}

    shapes = {f"blocks.{layer}.{name}": dims for layer in range(shape.layers) for name, dims in block.items()}
    shapes |= {f"moba.{layer}.{name}": dims for layer in range(shape.attention_layers) for name, dims in common.items()}
    shapes |= {f"{norm}.{part}": (width,) for norm in ("blocks.0.ln0", "ln_out") for part in ("weight", "bias")}
    shapes |= dict.fromkeys(("emb.weight", "head.weight"), (shape.vocab, width))
    return {name: dims for name, dims in shapes.items() if name not in UNUSED}


def large_matrices(shape: ModelShape) -> dict[str, tuple[int, ...]]:
    """The embedding, the head and each layer's six large matrices, as (outputs, inputs). Only these are quantised."""
    return {name: dims for name, dims in tensor_shapes(shape).items() if name.endswith(".weight") and len(dims) == 2}


def validate(tensors: Mapping[str, Tensor], origin: str) -> tuple[ModelShape, dict[str, Tensor]]:
    """Read a model's sizes off its tensors, check every tensor against them, and flatten the vectors."""
    _refuse_other_kinds(tensors.keys(), origin)
    layers, attention_layers = _count(_LAYER_NUMBER, tensors), _count(_ATTENTION_LAYER_NUMBER, tensors)
    _check_names(tensors.keys(), layers, attention_layers, origin)
    shape = _measure(tensors, layers, attention_layers, origin)
    if attention_layers and (layers % attention_layers or shape.width % ATTENTION_HEAD_SIZE):
        raise LoadError(
            f"{origin} has {attention_layers} attention layers among {layers} of width {shape.width}, but RWKV-X "
            f"spaces them evenly and has heads of {ATTENTION_HEAD_SIZE}; use a whole RWKV-X checkpoint."
        )
    checked = {}
    for name, dims in tensor_shapes(shape).items():
        tensor = tensors[name]
        if tensor.dtype not in DTYPES:
            raise LoadError(f"{origin} stores {name} as {tensor.dtype}; use the model's unquantised release.")
        if name.endswith(".r_k"):
            fits = tensor.shape == (shape.heads, shape.head_size) and tensor.numel() == shape.width
        else:
            fits = tensor.shape == dims or (len(dims) == 1 and tensor.shape in ((1, *dims), (1, 1, *dims)))
        if not fits:
            raise _misshapen(name, tensor, origin)
        checked[name] = tensor.flatten() if len(dims) == 1 else tensor
    return shape, checked


def stack_state(tensors: Mapping[str, Tensor], shape: ModelShape, origin: str) -> Tensor | None:
    """Check a file's `time_state` tensors and stack them in fp32, in their stored orientation. None if it has none."""
    layers = layers_of(tensors, shape, origin)
    if not layers:
        return None
    wkv = torch.stack([layer.float() for layer in layers])
    if not wkv.isfinite().all():
        raise LoadError(f"{origin} {NOT_FINITE}.")
    return wkv


def _refuse_other_kinds(names: Collection[str], origin: str) -> None:
    for pattern, relative in RELATIVES.items():
        if any(re.search(pattern, name) for name in names):
            raise LoadError(f"{origin} is {relative}; only RWKV-7 and RWKV-X run here, so use a file named rwkv7-….")
    if names and all(name.endswith(".time_state") for name in names):
        raise LoadError(f"{origin} is a tuned state, not a model; give the checkpoint that it was tuned on.")
    if names and all("lora_" in name for name in names):
        raise LoadError(f"{origin} is a LoRA adapter, not a model; merge it into its base model first.")
    if not any(name.endswith((".att.r_k", ".att.k_k")) for name in names):
        raise LoadError(
            f"{origin} is not an RWKV-7 model (it has no att.r_k tensor); "
            "use an RWKV-7 checkpoint, and if it comes in shards, name their folder."
        )


def _count(layer_number: re.Pattern[str], names: Collection[str]) -> int:
    return len({match[1] for match in map(layer_number.match, names) if match})


def _check_names(names: Collection[str], layers: int, attention_layers: int, origin: str) -> None:
    depth = ModelShape(layers, 0, 0, 0, 0, Ranks(0, 0, 0, 0), attention_layers)  # which alone decides the names
    expected = tensor_shapes(depth).keys()
    if missing := expected - names:
        raise LoadError(f"{origin} lacks {some(missing)}; use a whole model, or if this is one shard, name its folder.")
    unknown = {name for name in set(names) - expected - UNUSED if not STATE_NAME.fullmatch(name)}
    if unknown:
        raise LoadError(
            f"{origin} has tensors that RWKV-7 does not ({some(unknown)}), and skipping them would give wrong "
            "answers; use a plain RWKV-7 checkpoint, with any adapter merged in."
        )


def _measure(tensors: Mapping[str, Tensor], layers: int, attention_layers: int, origin: str) -> ModelShape:
    def sides(name: str) -> tuple[int, int]:
        tensor = tensors[name]
        if tensor.ndim != 2 or tensor.numel() == 0:
            raise _misshapen(name, tensor, origin)
        return tensor.shape[0], tensor.shape[1]

    vocab, width = sides("emb.weight")
    decay, rate, gate = (sides(f"blocks.0.att.{c}1")[1] for c in "wag")
    residual = sides("blocks.1.att.v1")[1] if layers > 1 else 0
    return ModelShape(
        layers=layers,
        width=width,
        head_size=sides("blocks.0.att.r_k")[1],
        hidden=sides("blocks.0.ffn.key.weight")[0],
        vocab=vocab,
        ranks=Ranks(decay, rate, residual, gate),
        attention_layers=attention_layers,
    )


def _misshapen(name: str, tensor: Tensor, origin: str) -> LoadError:
    return LoadError(
        f"In {origin}, {name} has shape {tuple(tensor.shape)}, which does not fit the other tensors; "
        "use the original .pth file, or convert it again."
    )
