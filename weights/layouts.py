"""Translating each published layout into the names and orientation of the original `.pth`."""

import re

from torch import Tensor

from rwkv7.weights.errors import LoadError

LOW_RANK = re.compile(r"blocks\.\d+\.att\.[wavg][12]")
LAYER_PREFIX = re.compile(r"((?:[^.]+\.)*?)(?:blocks|model\.layers)\.\d+\.")  # captures what stands before it
# Left inside names by torch.compile, FSDP and activation checkpointing, which wrap single layers.
WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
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
RWKV_RS_RENAMES = (
    (r"^model\.embed_tokens\.", "emb."),
    (r"^model\.embedding_norm\.", "blocks.0.ln0."),
    (r"\.input_layernorm\.", ".ln1."),
    (r"\.post_attention_layernorm\.", ".ln2."),
    (r"\.linear_attn\.", ".att."),
    (r"\.mlp\.", ".ffn."),
    *FLA_RENAMES,  # the projections and the top level are named alike
)


def strip_prefix(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Remove what a trainer's wrappers or Transformers put before the names, such as `_forward_module.model.`."""
    tensors = {WRAPPERS.sub("", name): tensor for name, tensor in stored.items()}
    prefix = min((match[1] for match in map(LAYER_PREFIX.match, tensors) if match), key=len, default="")
    for part in prefix.split(".")[:-1]:  # a part at a time, because the head may be outside the innermost wrapper
        tensors = {name.removeprefix(f"{part}."): tensor for name, tensor in tensors.items()}
    return tensors


def is_rwkv_rs(stored: dict[str, Tensor]) -> bool:
    return any(".linear_attn." in name for name in stored)


def is_fla(stored: dict[str, Tensor]) -> bool:
    return any("model.layers." in name for name in stored) and not is_rwkv_rs(stored)


def is_native(stored: dict[str, Tensor]) -> bool:
    return any(name.startswith(("rwkv7.blocks.", "model.blocks.")) for name in stored)


def from_fla(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    return transpose_low_rank(split_mixes({renamed(name, FLA_RENAMES): t for name, t in stored.items()}))


def from_rwkv_rs(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    return {renamed(name, RWKV_RS_RENAMES): tensor for name, tensor in stored.items()}


def has_transposed_low_rank(stored: dict[str, Tensor], origin: str) -> bool:
    """Whether a converter transposed the low-rank matrices under their original names. Only the shapes show it."""
    names = (f"blocks.0.att.{c}1" for c in "wag")
    first_factors = [stored[name] for name in names if name in stored]
    if not first_factors or "emb.weight" not in stored:
        return False  # not a whole RWKV-7 model, which validation will say
    width = stored["emb.weight"].shape[-1:]
    for factor in first_factors:
        if factor.shape != width + width:
            return factor.shape[:1] != width
    raise LoadError(
        f"The low-rank matrices of {origin} are all square, so nothing shows whether its converter transposed them; "
        "use the model's .pth file."
    )


def renamed(name: str, renames: tuple[tuple[str, str], ...]) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def split_mixes(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Separate the six token-shift mixes, which GGUF and older flash-linear-attention files stack."""
    split: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if name.endswith(".att.x_x") and tensor.shape[:1] == (6,):
            split |= {name[:-1] + c: row for c, row in zip("rwkvag", tensor, strict=True)}
        else:
            split[name] = tensor
    return split


def transpose_low_rank(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.T if LOW_RANK.fullmatch(name) and t.ndim == 2 else t for name, t in tensors.items()}
