"""Writers of the files that users bring: each checkpoint layout, and small tokenizers."""

import json
import re
from contextlib import contextmanager

import pytest
from safetensors.torch import save_file

from rwkv7.weights.errors import LoadError

FLA_TOP = {"emb": "model.embeddings", "head": "lm_head", "ln_out": "model.norm"}
FLA_MODULES = {
    "ln0": "pre_norm",
    "ln1": "attn_norm",
    "ln2": "ffn_norm",
    "att.ln_x": "attn.g_norm",
    "att.receptance": "attn.r_proj",
    "att.key": "attn.k_proj",
    "att.value": "attn.v_proj",
    "att.output": "attn.o_proj",
}


@contextmanager
def refused(pattern):
    """Expect a LoadError of one line that matches `pattern` and goes on to a remedy."""
    with pytest.raises(LoadError, match=pattern) as caught:
        yield
    assert re.fullmatch(r".+; .+\.", str(caught.value))


def as_st(weights):
    return {name: (t.T if re.search(r"\.[wavg][12]$", name) else t).half() for name, t in weights.items()}


def as_native(weights, prefix="rwkv7."):
    return {name if name == "head.weight" else prefix + name: t for name, t in weights.items()}


def as_fla(weights):
    converted = {}
    for name, tensor in weights.items():
        if not name.startswith("blocks."):
            module, part = name.split(".")
            converted[f"{FLA_TOP[module]}.{part}"] = tensor
            continue
        _, layer, rest = name.split(".", 2)
        module, part = rest.rsplit(".", 1)
        if re.fullmatch(r"[wavg][012]", part):
            if layer == "0" and part[0] == "v":
                continue
            rest = f"attn.{part[0]}_lora.lora." + {"0": "2.bias", "1": "0.weight", "2": "2.weight"}[part[1]]
            tensor = tensor.flatten() if part[1] == "0" else tensor.T
        else:
            rest = f"{FLA_MODULES.get(module, module.replace('att', 'attn'))}.{part}"
            tensor = tensor.flatten() if part in ("k_k", "k_a") or rest == "ffn.x_k" else tensor
        converted[f"model.layers.{layer}.{rest}"] = tensor
    return converted


def as_rwkv_rs(weights):
    modules = {
        "emb": "model.embed_tokens",
        "blocks.0.ln0": "model.embedding_norm",
        "ln_out": "model.norm",
        "head": "lm_head",
    }
    in_layer = {
        "ln1": "input_layernorm",
        "ln2": "post_attention_layernorm",
        "att": "linear_attn",
        "att.ln_x": "linear_attn.g_norm",
    }
    in_layer |= {f"att.{name}": f"linear_attn.{name[0]}_proj" for name in ("receptance", "key", "value", "output")}
    converted = {}
    for name, tensor in weights.items():
        module, part = name.rsplit(".", 1)
        if module in modules:
            converted[f"{modules[module]}.{part}"] = tensor
        elif not re.fullmatch(r"blocks\.0\.att\.v[012]", name):
            _, layer, module = module.split(".", 2)
            converted[f"model.layers.{layer}.{in_layer.get(module, module.replace('ffn', 'mlp'))}.{part}"] = tensor
    return converted


def as_state(wkv):
    return {f"blocks.{layer}.att.time_state": state.clone() for layer, state in enumerate(wkv)}


def write_safetensors(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    return path


def write_shards(folder, tensors, count=3):
    """Returns the path of the index."""
    weight_map = {name: f"model-{i % count + 1:05}-of-{count:05}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        write_safetensors(folder / shard, {name: t for name, t in tensors.items() if weight_map[name] == shard})
    return write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def write_json(path, content):
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding="utf-8")
    return path


def bpe_definition():
    """A tokenizer.json of 266 ids built like GPT-NeoX's: two special tokens, bytes, merges, then added tokens."""
    # GPT-2's alphabet: printable Latin-1 characters, and U+0100 onwards for the other 68 bytes.
    alphabet = [chr(c) for c in (*range(33, 127), *range(161, 173), *range(174, 256 + 68))]
    merges = ["h e", "l l", "he ll", "hell o", "Ġ hello", "Ã ©"]
    tokens = ["<|endoftext|>", "<|padding|>", *alphabet, *(merge.replace(" ", "") for merge in merges)]
    added = {0: "<|endoftext|>", 1: "<|padding|>", 264: "   ", 265: "<é>"}
    flags = {"single_word": False, "lstrip": False, "rstrip": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": content, "special": i < 2, "normalized": i >= 2, **flags}
            for i, content in added.items()
        ],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": dict(byte_level),
        "post_processor": dict(byte_level),
        "decoder": dict(byte_level),
        "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges},
    }


def write_vocabulary(path, words=("ab", "abc")):
    """A vocabulary file in the World format: the 256 bytes, then `words`."""
    entries = [*(bytes([byte]) for byte in range(256)), *words]
    sizes = [len(entry if isinstance(entry, bytes) else entry.encode()) for entry in entries]
    lines = [f"{i} {entry!r} {size}\n" for i, (entry, size) in enumerate(zip(entries, sizes, strict=True), start=1)]
    path.write_text("".join(lines), encoding="utf-8")
    return path
