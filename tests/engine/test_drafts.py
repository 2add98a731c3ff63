"""The guesses that the engine verifies are those of the drafter's reference implementation."""

import pytest
import torch
from calls import Call
from safetensors.torch import load_file

from rwkv7 import LLM
from rwkv7.engine.client import Engine
from rwkv7.model.backends.cpu.backend import CpuBackend
from rwkv7.model.verifier import Verifier
from rwkv7.options.engine import EngineOptions
from rwkv7.weights.errors import LoadError

CLEAR = 0.05  # a smaller lead may be lost to rounding


@pytest.fixture(scope="module")
def folder(reference):
    return reference / "attention" / "g1-drafter"


@pytest.fixture(scope="module")
def expected(folder):
    return load_file(folder / "expected.safetensors")


@pytest.fixture(scope="module")
def engine(folder):
    model, drafter = str(folder / "model.pth"), str(folder / "mtp")
    options = EngineOptions(model=model, speculate=drafter, device="cpu", max_batch=2, fixed_guesses=3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuBackend, "is_asynchronous", True)  # so that rounds are queued as on a GPU
        with Engine(options) as engine:
            yield engine


@pytest.fixture
def guesses(monkeypatch, expected):
    """The drafts of each round, by the position that the drafter read last.

    The reference's text is no model's own. So each round is made to sample it, and to have guessed up to three tokens.
    """
    found, text, forward = {}, expected["tokens"], Verifier.forward

    def follow_the_text(verifier, feeds, *, ahead):
        ((slot, position, tokens, _),) = feeds
        position -= (4 - int(verifier.rows.kept[0])) * ahead
        found[position - 1] = verifier.drafts[slot, : len(tokens) - 1].tolist()
        right = len(found) % 4
        verifier.drafts[slot, :3] = (text[position + 1 : position + 4] + (torch.arange(3) >= right)) % 256
        rows = forward(verifier, feeds, ahead=ahead)
        verifier.logits[range(rows), text[position + 1 : position + 1 + rows]] = 1000
        return rows

    monkeypatch.setattr(Verifier, "forward", follow_the_text)
    return found


@pytest.mark.parametrize(("cached", "length"), [(0, 1), (0, 490), (0, 530), (300, 320)])
def test_after_a_prompt_and_after_rounds_that_keep_any_number_of_rows(engine, expected, guesses, cached, length):
    text = expected["tokens"].tolist()
    if cached:  # as a session's earlier turn, whose history the drafter keeps with the state
        Call(engine, text[:length], cache=(cached,), max_tokens=0).end()
    settings = {"temperature": 0, "max_tokens": 40, "logit_bias": {text[length]: 100.0}}
    call = Call(engine, text[:length], cache=(cached,), **settings)
    assert call.tokens()[:-1] == text[length : length + 39]  # the last may come from a plain step
    assert call.end().cached_tokens == cached
    compared = 0
    for position, drafts in guesses.items():
        clear = int((expected["margins"][position, : len(drafts)] > CLEAR).cumprod(0).sum())
        assert drafts[:clear] == expected["drafts"][position, :clear].tolist(), f"at {position}"
        compared += clear
    assert length - 1 in guesses
    assert compared > 30


@pytest.mark.parametrize(("speculate", "message"), [("lookpu", "no folder 'lookpu'"), (True, "must be 'off'")])
def test_a_value_that_names_no_way_to_speculate_is_refused(speculate, message):
    with pytest.raises(LoadError, match=message):
        LLM("demo", speculate=speculate)


def test_a_drafter_for_another_model_is_refused(folder):
    with pytest.raises(LoadError, match="not for 'demo'"):
        LLM("demo", speculate=folder / "mtp")
