"""Whole models with grouped weights on the Triton backend, against the reference backend with the same weights."""

from dataclasses import replace

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import write_gguf
from models import FORMATS, TRITON, make_runner
from random_model import random_weights, write_random_model
from rig import DEVICE, GPUS, error, needs_triton

from rwkv7.kernels.sequence_feed import Feed
from rwkv7.model.formats.choice import format_for
from rwkv7.weights.checkpoint import Checkpoint, open_checkpoint
from rwkv7.weights.synthetic import synthetic_checkpoint

LIMIT = 0.005  # as for float16
pytestmark = [needs_triton, pytest.mark.slow]


def largest_error(checkpoint, backend, batches):
    """Each batch lists its sequences' numbers of new tokens."""
    sequences, rows, results = max(map(len, batches)), max(map(sum, batches)), []
    for each in (backend, backend.fallback()):
        runner, random = make_runner(checkpoint, each, sequences, sequences, rows, capture=False), torch.Generator()
        runner.pool.clear(range(sequences))
        results.append([])
        for lengths in batches:
            tokens = [torch.randint(checkpoint.shape.vocab, (n,), generator=random).tolist() for n in lengths]
            runner.forward([Feed(slot, 0, fed) for slot, fed in enumerate(tokens)])
            results[-1] += [runner.logits[: len(lengths)].clone(), runner.logits_at(slice(1))]
    return max(map(error, *results))


@pytest.mark.parametrize("mode", ["int4", "int6"])
def test_a_model_of_awkward_sizes(tmp_path, mode):
    checkpoint = open_checkpoint(write_random_model(tmp_path / "model.pth", width=192, hidden=224, vocab=250))
    assert largest_error(checkpoint, replace(TRITON, format=FORMATS[mode]), [[9, 1], [1], [1, 1, 1]]) < LIMIT


def test_a_file_that_mixes_types(tmp_path):
    kinds = {"blocks.0.att.key.weight": Type.F16, "blocks.1.att.receptance.weight": Type.Q8_0, "emb.weight": Type.Q5_0}
    write_gguf(tmp_path / "model.gguf", random_weights(hidden=256), Type.Q4_1, kinds=kinds)
    checkpoint = open_checkpoint(tmp_path / "model.gguf")
    backend = replace(TRITON, format=format_for(checkpoint, FORMATS[None]))
    assert largest_error(checkpoint, backend, [[9], [1]]) < LIMIT


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q8_0"])
def test_files_from_llama_quantize(reference, kind):
    checkpoint = open_checkpoint(reference / f"gguf/tiny-{kind}.gguf")
    backend = replace(TRITON, format=format_for(checkpoint, FORMATS[None]))
    assert largest_error(checkpoint, backend, [[9], [1]]) < LIMIT


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["int4", "int6"])
@pytest.mark.parametrize(("size", "gpu"), [("0.1B", GPUS[-1]), ("2.9B", GPUS[-1]), ("7.2B", GPUS[0])])
def test_published_shapes(size, gpu, mode):
    whole = synthetic_checkpoint(size, str(DEVICE))
    checkpoint = Checkpoint(replace(whole.shape, layers=2), whole.tensor)
    batches = [[1000, 24], [1], [1, 1], [1] * 4, [1] * 32, [1, 255]]
    assert largest_error(checkpoint, replace(TRITON, gpu=gpu, format=FORMATS[mode]), batches) < LIMIT
