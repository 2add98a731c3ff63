"""Writing RWKV-7 as GGUF files with the `gguf` package, in the layout of llama.cpp's converter."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

NORMS = {"ln1": "attn_norm", "ln2": "attn_norm_2", "att.ln_x": "time_mix_ln"}
MATRICES = {f"att.{name}": f"time_mix_{name}" for name in ("receptance", "key", "value", "output")}
MATRICES |= {f"ffn.{name}": f"channel_mix_{name}" for name in ("key", "value")}
# The package cannot quantise to these types, so their blocks are random: with halves of this size at these offsets.
HALVES = {
    Type.Q2_K: {80: 4e-3, 82: 6e-3},
    Type.Q4_K: {0: 3e-4, 2: 2.2e-3},
    Type.Q5_K: {0: 1.5e-4, 2: 2.3e-3},
    Type.Q6_K: {208: 4e-5},
    Type.IQ4_NL: {0: 1e-3},
}
BYTES = [b"", *(bytes([byte]) for byte in range(1, 256))]


def encode(values, kind, seed=0):
    """The bytes of a tensor of that type."""
    if kind not in HALVES:
        return gguf.quantize(values, kind)
    random = np.random.default_rng(seed)
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(values.size // size, block_bytes), dtype=np.uint8)
    for offset, typical in HALVES[kind].items():
        halves = (typical * random.uniform(0.9, 1.1, (len(blocks), 1))).astype(np.float16)
        blocks[:, offset : offset + 2] = halves.view(np.uint8)
    return blocks.reshape(len(values), -1)


def write_gguf(path, weights, kind=Type.F16, *, kinds=None, pieces=BYTES, architecture="rwkv7", metadata=None):
    """Write a .pth state dict, and return the values that the file holds, under the same names.

    `kind` is the type of the large matrices, and `kinds` that of single matrices, by name.
    """
    out, held, kinds = gguf.GGUFWriter(path, architecture), dict(weights), kinds or {}
    settings = {"rwkv7.wkv.head_size": weights["blocks.0.att.r_k"].shape[1], "rwkv7.attention.layer_norm_epsilon": 1e-5}
    if pieces:
        spare = range(len(pieces), len(weights["emb.weight"]))
        tokens = [repr(piece)[2:-1] or "<s>" for piece in pieces] + [f"[PAD{i}]" for i in spare]
        types = [1 if piece else 3 for piece in pieces] + [5] * len(spare)
        settings |= {
            "tokenizer.ggml.model": "rwkv",
            "tokenizer.ggml.tokens": tokens,
            "tokenizer.ggml.token_type": types,
        }
    for key, value in (settings | (metadata or {})).items():
        out.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    def add_vector(stored_name, tensor):
        out.add_tensor(stored_name, tensor.float().numpy())

    def add_matrix(stored_name, name, default, transposed=False):
        values = (weights[name].T if transposed else weights[name]).float().contiguous().numpy()
        chosen = kinds.get(name, default)
        data = encode(values, chosen, seed=len(out.tensors[0]))
        out.add_tensor(f"{stored_name}.weight", data, raw_dtype=chosen)
        stored = torch.from_numpy(gguf.dequantize(data, chosen).copy())
        held[name] = stored.T if transposed else stored

    def add_norm(stored_name, name):
        for part in ("weight", "bias"):
            add_vector(f"{stored_name}.{part}", weights[f"{name}.{part}"])

    add_matrix("token_embd", "emb.weight", kind)
    add_matrix("output", "head.weight", kind)
    add_norm("token_embd_norm", "blocks.0.ln0")
    add_norm("output_norm", "ln_out")
    for layer in range(sum(name.endswith(".r_k") for name in weights)):
        stored, block = f"blk.{layer}", f"blocks.{layer}"
        for name, stored_name in NORMS.items():
            add_norm(f"{stored}.{stored_name}", f"{block}.{name}")
        for name, stored_name in MATRICES.items():
            add_matrix(f"{stored}.{stored_name}", f"{block}.{name}.weight", kind)
        add_vector(
            f"{stored}.time_mix_lerp_fused.weight", torch.stack([weights[f"{block}.att.x_{c}"] for c in "rwkvag"])
        )
        add_vector(f"{stored}.channel_mix_lerp_k.weight", weights[f"{block}.ffn.x_k"].flatten())
        for name in ("w0", "a0", "v0", "k_k", "k_a", "r_k", "w1", "w2", "a1", "a2", "v1", "v2", "g1", "g2"):
            source = f"{block}.att.{name.replace('v', 'a') if layer == 0 else name}"  # the converter's filler
            if name[1] in "12":
                add_matrix(f"{stored}.time_mix_{name}", source, Type.F32 if "w" in name else Type.F16, transposed=True)
            else:
                add_vector(f"{stored}.time_mix_{name}.weight", weights[source].flatten())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return held
