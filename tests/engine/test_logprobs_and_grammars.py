"""Log-probabilities and grammars, on whichever device there is."""

import json
import re

import pytest
import torch
from calls import Call
from llguidance import LLMatcher
from official import official_model
from random_model import write_random_model

from rwkv7.engine.client import Engine
from rwkv7.options.engine import EngineOptions

LIMIT = 0.05  # fp16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("guided") / "model.pth")


@pytest.fixture(scope="module")
def engine(model):
    with Engine(EngineOptions(model=str(model), max_batch=4)) as engine:
        yield engine


def text(call):
    call.tokens()
    return "".join(update.text for update in call.updates)


@pytest.mark.parametrize(("length", "max_tokens"), [(1, 3), (2, 0), (700, 0), (700, 5)])
def test_logprobs_are_the_models_own_whatever_the_settings_and_neighbours(engine, model, length, max_tokens):
    prompt, neighbour = torch.randint(256, (length,)).tolist(), Call(engine, [3], max_tokens=10**6)
    settings = {"temperature": 2, "frequency_penalty": 3, "logit_bias": {4: 6.0}, "seed": 0, "logprobs": 3}
    call = Call(engine, prompt, cache=(1, 600), fields={"score_prompt": True}, max_tokens=max_tokens, **settings)
    tokens = prompt + [token for token in call.tokens() if token is not None]
    engine.cancel(neighbour.id)
    found = call.updates[0].prompt_logprobs + [update.logprobs for update in call.updates if update.logprobs]
    expected = official_model(model).forward(tokens, None, full_output=True)[0].log_softmax(1)[:-1]
    for (logprob, top), token, row in zip(found, tokens[1:], expected, strict=True):
        assert logprob == pytest.approx(float(row[token]), abs=LIMIT)
        assert [value for _, value in top] == pytest.approx(row.topk(3).values.tolist(), abs=LIMIT)
        assert dict(top).get(token, logprob) == logprob


def test_a_random_model_keeps_to_its_grammar_beside_free_neighbours(engine):
    schema = {"type": "array", "items": {"enum": ["é", 7, None]}, "minItems": 2, "maxItems": 4}
    grammar = LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_flexible": False})
    free = Call(engine, [1], seed=0, max_tokens=60)
    lists = [Call(engine, [1], seed=seed, grammar=grammar, max_tokens=99, logit_bias={65: 100.0}) for seed in range(5)]
    digits = Call(engine, [1], temperature=0, grammar='start: /[0-9]{5}/ "!"')
    for call in lists:
        assert 2 <= len(items := json.loads(text(call))) <= 4
        assert set(items) <= {"é", 7, None}
        assert call.end().finish_reason == "stop"
    assert re.fullmatch("[0-9]{5}!", text(digits))
    assert not re.fullmatch(r"[\[\]0-9,\"énul!]*", text(free))


def test_a_broken_grammar_fails_only_its_request(engine):
    assert "grammar" in str(Call(engine, [1], grammar="start: missing").end().error)
    assert len(Call(engine, [1]).tokens()) == 20
