"""Translating each published layout into the names and orientation of the original `.pth`."""

import re
from collections.abc import Iterator

from torch import Tensor

from rwkv7.weights.errors import LoadError

LOW_RANK = re.compile(r"blocks\.\d+\.att\.[wavg][12]")
NATIVE_PREFIX = re.compile(r"^(rwkv7|model)\.")
# Applied in order, these turn a flash-linear-attention name into the original one.
FLA_RENAMES = (
    (r"^model\.embeddings\.", "emb."),
    (r"^model\.norm\.", "ln_out."),
    (r"^lm_head\.", "head."),
    (r"^model\.layers\.", "blocks."),
    (r"\.pre_norm\.", ".ln0."),
    (r"\.attn_norm\.", ".ln1."),
    (r"\.ffn_norm\.", ".ln2."),
    (r"\.attn\.", ".att."),
    (r"\.g_norm\.", ".ln_x."),
    (r"\.r_proj\.", ".receptance."),
    (r"\.k_proj\.", ".key."),
    (r"\.v_proj\.", ".value."),
    (r"\.o_proj\.", ".output."),
    (r"_lora\.lora\.2\.bias$", "0"),
    (r"_lora\.lora\.0\.weight$", "1"),
    (r"_lora\.lora\.2\.weight$", "2"),
)


def is_fla(stored: dict[str, Tensor]) -> bool:
    return any(name.startswith("model.layers.") for name in stored)


def is_native(stored: dict[str, Tensor]) -> bool:
    return any(name.startswith(("rwkv7.blocks.", "model.blocks.")) for name in stored)


def from_fla(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    return _transpose_low_rank(dict(_fla_entries(stored)))


def from_native(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    return {NATIVE_PREFIX.sub("", name): tensor for name, tensor in stored.items()}


def from_converted(stored: dict[str, Tensor], origin: str) -> dict[str, Tensor]:
    """Safetensors under the original names. Some converters transpose the low-rank matrices and none says so."""
    first_factors = [stored[name] for c in "wag" if (name := f"blocks.0.att.{c}1") in stored]
    if not first_factors or "emb.weight" not in stored:
        return stored  # not a whole RWKV-7 model, which validation will say
    width = stored["emb.weight"].shape[-1:]
    for factor in first_factors:
        if factor.shape != width + width:
            return stored if factor.shape[:1] == width else _transpose_low_rank(stored)
    raise LoadError(
        f"The low-rank matrices of {origin} are all square, so nothing shows whether its converter transposed them; "
        "use the model's .pth file."
    )


def _fla_entries(stored: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in stored.items():
        for pattern, replacement in FLA_RENAMES:
            name = re.sub(pattern, replacement, name)
        if name.endswith(".att.x_x") and tensor.shape[:1] == (6,):  # older files stack the six token-shift mixes
            yield from ((name[:-1] + c, row) for c, row in zip("rwkvag", tensor, strict=True))
        else:
            yield name, tensor


def _transpose_low_rank(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.T if LOW_RANK.fullmatch(name) and t.ndim == 2 else t for name, t in tensors.items()}
