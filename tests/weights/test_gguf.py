"""Reading GGUF files: their values against the `gguf` package's, their vocabularies, and those that are refused."""

import logging
import struct

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import BYTES, write_gguf
from model_files import refused
from random_model import random_weights, write_random_model

from rwkv7.chat.template import template_for
from rwkv7.weights.base_model import BaseModelRecord
from rwkv7.weights.checkpoint import open_checkpoint
from rwkv7.weights.schema import large_matrices, tensor_shapes
from rwkv7.weights.source import open_model
from rwkv7.weights.world import world_tokenizer

WEIGHTS = random_weights(width=256, hidden=768, vocab=700)
SMALL = random_weights(layers=1, width=32, head_size=16, ranks=(8, 8, 8, 8), vocab=300)
EXACT_TYPES = [Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q4_K, Type.Q5_K, Type.Q6_K]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def assert_holds(checkpoint, held):
    for name, size in tensor_shapes(checkpoint.shape).items():
        assert torch.equal(checkpoint.tensor(name).float(), held[name].float().reshape(size)), name
        assert checkpoint.tensor(name).shape == size


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16])
def test_floats_equal_the_original_checkpoint(path, kind):
    write_gguf(path, WEIGHTS, kind)
    checkpoint = open_checkpoint(path)
    assert (checkpoint.shape.ranks, checkpoint.shape.head_size, checkpoint.layouts) == ((32, 48, 16, 96), 64, {})
    assert_holds(checkpoint, WEIGHTS)


@pytest.mark.parametrize("kind", EXACT_TYPES, ids=lambda kind: kind.name)
def test_quantised_matrices_keep_their_values_and_their_size(path, kind, caplog):
    held = write_gguf(path, WEIGHTS, kind)
    checkpoint = open_checkpoint(path)
    assert_holds(checkpoint, held)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    for name, (outputs, inputs) in large_matrices(checkpoint.shape).items():
        matrix = checkpoint.grouped(name)
        assert np.array_equal(matrix.dequantize(), held[name].numpy())
        assert matrix.nbytes == checkpoint.layouts[name].nbytes(outputs, inputs)
        assert matrix.nbytes <= 1.03 * outputs * inputs / block * block_bytes
    assert not caplog.records


def test_a_matrix_of_several_chunks(path):
    held = write_gguf(path, random_weights(layers=1, width=256, vocab=4500), kinds={"head.weight": Type.Q6_K})
    checkpoint = open_checkpoint(path)
    assert np.array_equal(checkpoint.grouped("head.weight").dequantize(), held["head.weight"].numpy())
    assert torch.equal(checkpoint.tensor("head.weight"), held["head.weight"])


def test_each_tensor_has_its_own_type(path):
    kinds = {"blocks.1.att.key.weight": Type.Q5_1, "head.weight": Type.BF16, "blocks.1.att.g2": Type.Q8_0}
    held = write_gguf(path, WEIGHTS, Type.Q4_K, kinds=kinds, metadata={"general.file_type": 7})
    checkpoint = open_checkpoint(path)
    assert_holds(checkpoint, held)
    assert [checkpoint.layouts[f"blocks.1.att.{name}.weight"].bits for name in ("key", "value")] == [5, 4]
    assert "head.weight" not in checkpoint.layouts


@pytest.mark.parametrize("kind", [Type.Q2_K, Type.IQ4_NL, Type.TQ2_0], ids=lambda kind: kind.name)
def test_other_types_are_widened_with_a_notice(path, kind, caplog):
    held = write_gguf(path, WEIGHTS, kinds={"head.weight": kind})["head.weight"].numpy()
    matrix = open_checkpoint(path).grouped("head.weight")
    assert matrix.bits == 8 and np.linalg.norm(matrix.dequantize() - held) < 0.01 * np.linalg.norm(held)
    (notice,) = caplog.records
    assert notice.levelno == logging.WARNING and f"{kind.name} weights, which are widened" in notice.message


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_K_M"])
def test_the_files_of_llama_quantize(reference, kind):
    file = reference / f"gguf/tiny-{kind}.gguf"
    checkpoint, original = open_checkpoint(file), open_checkpoint(reference / "gguf/tiny.pth")
    stored = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(file).tensors}
    assert checkpoint.shape == original.shape
    for name in tensor_shapes(checkpoint.shape).keys() - checkpoint.layouts.keys():
        assert torch.equal(checkpoint.tensor(name).float(), original.tensor(name).float()), name
    for name in checkpoint.layouts:
        stored_name = name.replace("blocks.", "blk.").replace("att.", "time_mix_").replace("ffn.", "channel_mix_")
        stored_name = stored_name.replace("emb.", "token_embd.").replace("head.", "output.")
        assert np.array_equal(checkpoint.grouped(name).dequantize(), stored[stored_name]), name
    records = BaseModelRecord.of("tiny", original), BaseModelRecord.of("tiny", checkpoint)
    assert records[0].matches(records[1]) and records[1].matches(records[0])


def test_a_state_tuned_for_a_model_fits_its_gguf_file_and_no_other(path):
    base = BaseModelRecord.of("model", open_checkpoint(write_random_model(path.with_suffix(".pth"))))
    write_gguf(path, random_weights(), Type.Q4_0)
    assert base.matches(BaseModelRecord.of("", open_checkpoint(path)))
    write_gguf(path, random_weights(seed=1), Type.Q4_0)
    assert not base.matches(BaseModelRecord.of("", open_checkpoint(path)))


# Vocabularies


def test_the_world_vocabulary_survives_its_escapes(path):
    world = world_tokenizer()
    write_gguf(path, random_weights(layers=1, width=16, head_size=16, vocab=65536), pieces=world.pieces)
    assert open_model(str(path), None, "cpu").tokenizer.pieces == world.pieces


def test_only_a_file_s_ordinary_tokens_match_text(path):
    pieces = [b"", *(bytes([byte]) for byte in range(256)), b"", b'it\'s "\\n"', "é\n".encode()]
    write_gguf(path, SMALL, pieces=pieces)
    tokenizer = open_model(str(path), None, "cpu").tokenizer
    assert tokenizer.pieces == pieces
    assert tokenizer.encode('it\'s "\\n"é\n') == [258, 259]
    assert tokenizer.encode("<s>[PAD270]") == [byte + 1 for byte in b"<s>[PAD270]"]


def test_the_tokenizer_option_comes_before_the_file_s(path):
    write_gguf(path, SMALL, metadata={"tokenizer.ggml.model": "gpt2"})
    with refused("'gpt2'; give --tokenizer"):
        open_model(str(path), None, "cpu")
    assert open_model(str(path), "bytes", "cpu").tokenizer.encode("a") == [97]


def test_a_file_without_a_vocabulary_is_treated_as_other_checkpoints(path):
    write_gguf(path, random_weights(layers=1), pieces=None, metadata={"tokenizer.ggml.model": "none"})
    assert open_model(str(path), None, "cpu").tokenizer.encode("a") == [97]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pieces": BYTES[:200]}, "no token for byte 0x00"),
        ({"pieces": BYTES + [b"ab"] * 100}, "356 tokens, but embeddings for 300"),
        ({"metadata": {"tokenizer.ggml.token_type": [1, 1]}}, "vocabulary cannot be read"),
        ({"metadata": {"tokenizer.ggml.tokens": "text"}}, "tokenizer.ggml.tokens cannot be read"),
    ],
)
def test_a_vocabulary_that_is_wrong(path, options, cause):
    write_gguf(path, SMALL, **options)
    with refused(cause):
        open_model(str(path), None, "cpu")


@pytest.mark.parametrize(
    ("name", "title", "template"),
    [
        ("rwkv7-1.5B-world-Q8_0.gguf", "Model", "world"),
        ("rwkv7-g1d-0.4b-Q8_0.gguf", "Rwkv7 World", "g1"),
        ("sha256-0123abcd", "fla-hub/Rwkv7 1.5B World", "world"),
        ("model.gguf", "Rwkv7 1.5B G1", "g1"),
    ],
)
def test_the_template_follows_the_name_and_then_the_title(tmp_path, name, title, template):
    write_gguf(tmp_path / name, SMALL, metadata={"general.name": title, "tokenizer.chat_template": "rwkv-world"})
    assert template_for(open_model(str(tmp_path / name), None, "cpu").origin).name == template


# Folders


def test_a_folder_of_quantisations(tmp_path):
    for name in ("m-BF16", "m-F16", "m-q4_k_m", "m-Q8_0", "imatrix"):
        write_gguf(tmp_path / f"{name}.gguf", SMALL)
    assert open_model(str(tmp_path), None, "cpu").origin.endswith("/m-q4_k_m.gguf")
    assert open_model(f"{tmp_path}:f16", None, "cpu").name == "m-F16"
    with refused("no GGUF file of Q4_K; choose from 'BF16', 'F16', 'Q8_0', 'q4_k_m'"):
        open_model(f"{tmp_path}:Q4_K", None, "cpu")
    write_gguf(tmp_path / "another-Q8_0.gguf", SMALL)
    for name in (str(tmp_path), f"{tmp_path}:Q8_0"):
        with refused("several checkpoints"):
            open_model(name, None, "cpu")


# Refusals


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"architecture": "llama"}, "architecture 'llama'"),
        ({"architecture": "arwkv7"}, "architecture 'arwkv7'"),
        ({"architecture": "rwkv6"}, "architecture 'rwkv6'"),
        ({"metadata": {"split.count": 3}}, "llama-gguf-split --merge"),
        ({"metadata": {"general.type": "adapter"}}, "LoRA adapter"),
        ({"metadata": {"rwkv7.attention.layer_norm_epsilon": 1e-6}}, "layer_norm_epsilon"),
        ({"metadata": {"rwkv7.wkv.head_size": 0}}, "head_size is 0"),
    ],
)
def test_other_models(path, options, cause):
    write_gguf(path, SMALL, **options)
    with refused(cause):
        open_checkpoint(path)


def test_a_file_cut_off_anywhere(path):
    write_gguf(path, SMALL, Type.Q8_0)
    whole = path.read_bytes()
    for size in [*range(4, 9000, 331), len(whole) // 2, len(whole) - 1]:
        path.write_bytes(whole[:size])
        with refused("cut off"):
            open_checkpoint(path)


def after(data, marker, skip, replacement):
    start = data.index(marker) + len(marker) + skip
    return data[:start] + replacement + data[start + len(replacement) :]


@pytest.mark.parametrize(
    ("marker", "skip", "replacement", "cause"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "version"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "damaged"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**60), "damaged"),
        (b"tokenizer.ggml.tokens", 16, struct.pack("<Q", 2**64 - 1), "damaged"),
        (b"token_embd.weight", 20, struct.pack("<I", 999), "pip install -U gguf"),
        (b"token_embd.weight", 20, struct.pack("<I", Type.I8), "I8 that the gguf package cannot read"),
        (b"token_embd.weight", 4, struct.pack("<Q", 16), "does not fit the other tensors"),
        (b"blk.0.time_mix_k_", 0, b"z", "lacks 'blocks.0.att.k_k'"),
    ],
)
def test_a_header_that_is_wrong(path, marker, skip, replacement, cause):
    write_gguf(path, SMALL)
    path.write_bytes(after(path.read_bytes(), marker, skip, replacement))
    with refused(cause):
        open_checkpoint(path).tensor("emb.weight")


def test_a_file_that_shrinks_after_it_was_opened(path):
    write_gguf(path, SMALL)
    checkpoint = open_checkpoint(path)
    path.write_bytes(b"")
    with refused("changed while"):
        checkpoint.tensor("head.weight")
