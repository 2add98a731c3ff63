"""Clients that resend their whole history: what is resumed, and that the answer is that of a cold run."""

from contextlib import closing

import pytest
from generations import chat, complete
from random_model import write_random_model

from rwkv7 import SamplingParams
from rwkv7.chat.template import TEMPLATES
from rwkv7.options.engine import EngineOptions
from rwkv7.options.sessions import SessionOptions
from rwkv7.service.service import Service

PARAMS = SamplingParams(max_tokens=8, seed=1, top_p=1, ignore_eos=True)


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    model = write_random_model(tmp_path_factory.mktemp("prefixes") / "random.pth")
    with closing(Service.load(EngineOptions(model=str(model), device="cpu", dtype="float32"))) as service:
        yield service


@pytest.fixture(scope="module")
def cold(warm):
    return Service(warm.engine, TEMPLATES["g1"], SessionOptions(prefix_cache=False))


def message(role, text):
    return {"role": role, "content": text}


@pytest.mark.parametrize("effort", ["none", "low", "medium"])
def test_the_next_turn_a_regenerate_an_edit_and_a_shared_system_prompt_resume(warm, cold, effort):
    options = {"reasoning_effort": effort, "thinking_budget": 3}

    def ask(*messages):
        hit, miss = (chat(service, messages, PARAMS, **options).wait()[0] for service in (warm, cold))
        assert (hit.token_ids, miss.cached_tokens) == (miss.token_ids, 0)
        return hit

    system = message("system", f"Think with {effort} effort, and answer briefly.")
    head = 1 + len(f"System: {system['content']}\n\n")  # a token is a byte
    one, two = (message("user", f"This is question number {number}.") for number in (1, 2))
    first = ask(system, one)
    history = [system, one, message("assistant", "An answer, as the client kept it.")]
    asked = head + len(f"User: {one['content']}\n\n")
    answered = asked + len(f"Assistant: {history[-1]['content']}\n\n")
    suffix = " (think a bit)" * (effort == "low")  # which the history lacks, so that message is read again

    assert first.cached_tokens == 0
    assert ask(*history, two).cached_tokens == (head if suffix else asked)
    assert ask(*history, two).cached_tokens == answered + len(f"User: {two['content']}{suffix}\n\n")
    assert ask(*history, message("user", "An edit")).cached_tokens == answered
    assert ask(system, message("user", "Another chat")).cached_tokens == head


def test_prompts_that_share_a_document_resume_near_its_end(warm, cold):
    document = "A long document. " * 80
    complete(warm, [f"{document}One?"], PARAMS).wait()
    hit, miss = (complete(service, [f"{document}Two?"], PARAMS).wait()[0] for service in (warm, cold))
    assert (hit.token_ids, hit.cached_tokens, miss.cached_tokens) == (miss.token_ids, 1280, 0)


@pytest.mark.parametrize(
    ("document", "question", "cached"),
    [(1000, 100, 768), (1830, 480, 1024), (4050, 120, 3840), (1100, 700, 1024), (2100, 600, 2048)],
)
def test_a_document_resumes_wherever_its_question_starts(warm, cold, document, question, cached):
    first, second = ([f"Of {document} bytes".ljust(document, ".") + letter * question] for letter in "ab")
    complete(warm, first, PARAMS).wait()
    hit, miss = (complete(service, second, PARAMS).wait()[0] for service in (warm, cold))
    assert (hit.token_ids, hit.cached_tokens) == (miss.token_ids, cached)


def test_the_samples_of_one_request_read_their_prompt_once_also_without_the_cache(cold):
    prompt = "A prompt that is worth sharing."
    replies = complete(cold, [prompt], PARAMS, n=3).wait()
    assert [reply.cached_tokens for reply in replies] == [0, len(prompt), len(prompt)]
    for choice, reply in enumerate(replies):
        params = SamplingParams(max_tokens=8, seed=1 + choice, ignore_eos=True)
        assert reply.token_ids == complete(cold, [prompt], params).wait()[0].token_ids
