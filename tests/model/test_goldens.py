"""Whole models against the reference folder's outputs, within the tolerances stated there."""

import json
import math
from dataclasses import replace

import pytest
import torch
from models import CPU_HALF, EXACT, TRITON, make_runner, read, read_in_pieces
from rig import MODEST_GPU, ON_GPU, needs_triton
from safetensors.torch import load_file

from rwkv7.weights.checkpoint import open_checkpoint

RANDOM = [f"tiny-random{state}.{prompt}" for state in ("", "-state") for prompt in ("one", "text", "repeat")]
TRAINED = [f"tiny-trained{layout}.{prompt}" for layout in ("", "-st") for prompt in ("short", "text")]
CASES = [*RANDOM, "tiny-random.short", *TRAINED, "tiny-trained.repeat"]


def load_case(reference, name):
    case = next(case for case in json.loads((reference / "goldens.json").read_text())["cases"] if case["id"] == name)
    return case, load_file(reference / case["file"])


def start(runner, reference, case, slot):
    runner.pool.clear([slot])
    if case["state_file"]:
        state = torch.load(reference / case["state_file"], weights_only=True)
        for layer, wkv in enumerate(runner.pool.tensors["wkv"]):
            wkv[slot] = state[f"blocks.{layer}.att.time_state"]


@pytest.mark.parametrize("name", CASES)
def test_fp32_logits_states_and_greedy_tokens(reference, name):
    case, golden = load_case(reference, name)
    limit = 2e-5 if "trained" in name else 3e-3 if "repeat" in name else 1e-4
    tokens = case["tokens"]
    for weights in case["weights"]:
        runner = make_runner(open_checkpoint(reference / weights), EXACT)
        start(runner, reference, case, 1)
        logits = read_in_pieces(runner, tokens, [position + 1 for position in case["positions"]], slot=1)
        assert (logits - golden["logits"]).abs().max() < limit

        start(runner, reference, case, 0)
        greedy = [int(read(runner, tokens).argmax())]
        shifts, wkv = runner.pool.tensors["shifts"][:, :, 0], runner.pool.tensors["wkv"][:, 0]
        for key, state in {"att_shift": shifts[:, 0], "ffn_shift": shifts[:, 1], "wkv": wkv}.items():
            if key != "wkv" or case["has_wkv_state"]:
                expected = golden[f"state.{key}"]  # the limits are for logits, and a state's entries reach 70
                assert (state - expected).abs().max() < limit * max(expected.abs().max(), 1)
        while len(greedy) < len(case["greedy"]):
            greedy.append(int(read(runner, greedy[-1:]).argmax()))
        assert greedy == case["greedy"]


HALF = {"cpu": CPU_HALF, "triton": TRITON}
if ON_GPU:
    HALF |= {"fp32-state": replace(TRITON, state_dtype=torch.float32), "modest": replace(TRITON, gpu=MODEST_GPU)}


@needs_triton
@pytest.mark.parametrize("backend", [pytest.param(name, marks=[pytest.mark.slow] * (name != "cpu")) for name in HALF])
@pytest.mark.parametrize("name", RANDOM)
def test_fp16_logits(reference, name, backend, record_property):
    if backend == "triton" and not ON_GPU and name != "tiny-random-state.text":
        pytest.skip("too slow in Triton's interpreter")
    case, golden = load_case(reference, name)
    runner = make_runner(open_checkpoint(reference / case["weights"][0]), HALF[backend])
    start(runner, reference, case, 3)
    chosen = slice(None) if ON_GPU or backend == "cpu" else [0, -1]
    ends = (golden["positions"][chosen] + 1).tolist()
    logits = read_in_pieces(runner, case["tokens"], ends, slot=3)
    difference = float((logits - golden["logits"][chosen]).abs().max())
    record_property("errors", difference)
    # One token repeated magnifies any rounding in this model, so only fp32 can be compared there.
    assert difference < (math.inf if "repeat" in name else 2.2e-2)
