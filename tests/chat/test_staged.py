"""Replies in parts, from scripted output that is split into tokens in many ways."""

import functools
import random
from types import SimpleNamespace

import pytest

from rwkv7 import SamplingParams
from rwkv7.chat.options import ChatOptions
from rwkv7.chat.plan import plan_reply
from rwkv7.chat.staged import new_reply
from rwkv7.chat.template import TEMPLATES
from rwkv7.chat.tools import FENCED, TAGGED, form_of, parse_tools
from rwkv7.engine.job import Job
from rwkv7.engine.messages import Logprobs, Request
from rwkv7.weights.tokenizer import ByteTokenizer
from rwkv7.weights.world import world_tokenizer

world = functools.cache(world_tokenizer)
TOOLS = [{"function": {"name": "f", "parameters": {"type": "object"}}}]
THINK = {"reasoning_effort": "medium"}
ARGUMENTS = '{"a":{"b":"}\\n🦜"}}'
CALL = f'{{"name":"f","arguments":{ARGUMENTS}}}'


@pytest.fixture(params=["bytes", "world", "random"])
def run(request):
    """Answer each engine request of a reply with the next script, and take the parts after every token."""
    tokenizer = ByteTokenizer() if request.param == "bytes" else world()
    rng = random.Random(0)

    def encode(text):
        cuts = sorted(rng.choices(range(len(text) + 1), k=len(text) // 3)) if request.param == "random" else []
        return [
            t for start, end in zip([0, *cuts], [*cuts, None], strict=True) for t in tokenizer.encode(text[start:end])
        ]

    def run(*scripts, params=None, **options):
        options = ChatOptions(**options)
        plan = plan_reply(TEMPLATES["g1"], options, parse_tools(options.tools), SamplingParams(**params or {}))
        reply, sampling = new_reply(0, 1, plan, tokenizer), plan.first
        seen = SimpleNamespace(reply=reply, read=[], samplings=[], reasoning="", text="", calls=[], scored=b"")
        for script in scripts:
            seen.samplings.append(sampling)
            job = Job(0, Request([0], sampling))
            for token in [*encode(script), 0]:
                scores = None if sampling.logprobs is None else Logprobs(-1.0, ())
                over = reply.add(job.receive(token, tokenizer.pieces, scores, merge=False))
                take_parts(reply, seen, tokenizer)
                if over:
                    break
            if reply.sequel:
                seen.read.append("".join(seen.read[-1:]) + tokenizer.decode(reply.sequel.token_ids))
                sampling = reply.sequel.sampling
        assert reply.finish_reason and len(seen.read) == len(scripts) - 1
        assert (seen.reasoning, seen.text, seen.calls) == (reply.reasoning, reply.text, list(reply.tool_calls))
        return seen

    return run


def take_parts(reply, seen, tokenizer):
    seen.reasoning += reply.take_reasoning()
    seen.text += reply.take_text()
    seen.scored += b"".join(tokenizer.pieces[token] for token, _ in reply.take_scores())
    for position, call, first in reply.take_calls():
        assert first == (position == len(seen.calls))
        if first:
            seen.calls.append(call)
        else:
            seen.calls[position] = call._replace(arguments=seen.calls[position].arguments + call.arguments)


def test_a_thought_and_its_answer_share_one_request(run):
    seen = run(">\nHm, 1 < 2.\n\n</b> 🦜\n</think>\n\nYes.\n\nAnd </think> more.\n\nUser: next", **THINK)
    assert (seen.reasoning, seen.text) == ("Hm, 1 < 2.\n\n</b> 🦜", "Yes.\n\nAnd </think> more.")
    assert 0 < seen.reply.reasoning_tokens < len(seen.reply.token_ids) and seen.reply.outcome == "stop"


def test_stop_strings_apply_to_the_answer_alone(run):
    seen = run(">\nOne. Two.\n</think>\nThree\nFour. Five", params={"stop": [".", "\n"]}, **THINK)
    assert (seen.reasoning, seen.text) == ("One. Two.", "Three")


def test_stops_cut_the_answer_where_a_plain_search_does(run):
    rng = random.Random(1)
    for _ in range(100):
        stop, answer = ("".join(rng.choices("ab\n界<", k=k)) for k in (rng.randint(1, 3), 20))
        seen = run(f">{stop}x</think>x{answer}", params={"stop": stop}, tools=TOOLS, **THINK)
        assert seen.text == f"x{answer}".partition(stop)[0]


def test_a_budget_closes_the_thought(run):
    seen = run(">\n" + "hm 🦜 " * 20, ">\nDone", thinking_budget=9, params={"max_tokens": 50})
    assert seen.read == [f">\n{seen.reasoning}\n</think"] and seen.reasoning.startswith("hm")
    assert (seen.reply.reasoning_tokens, seen.samplings[1].max_tokens, seen.text) == (9, 41, "Done")
    assert "\ufffd" not in seen.reasoning


@pytest.mark.parametrize("budget", [None, 9])
def test_a_thought_that_uses_every_token_ends_with_length(run, budget):
    seen = run(">\n" + "hm " * 20, thinking_budget=budget, params={"max_tokens": 9}, **THINK)
    assert (seen.text, seen.reply.outcome, seen.reply.reasoning_tokens) == ("", "length", 9)


@pytest.mark.parametrize(("script", "read"), [(">\nhm", ">\nhm"), (">\nhm\n\nUser: x", ">\nhm"), ("", ">")])
def test_a_model_that_quits_in_mid_thought_is_asked_for_its_answer(run, script, read):
    seen = run(script, "> Yes", **THINK)
    assert (seen.read, seen.text) == ([f"{read}\n</think"], "Yes")


def test_a_grammar_begins_after_the_thought(run):
    seen = run(">\nhm.</think> Free text", '> {"a":"<tool_call>"}', response_format={"type": "json_object"}, **THINK)
    assert (seen.read, seen.reasoning, seen.text) == ([">\nhm.</think"], "hm.", '{"a":"<tool_call>"}')
    assert [bool(sampling.grammar) for sampling in seen.samplings] == [False, True]


def test_parallel_calls_after_text(run):
    calls = f">\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>\n\n"
    seen = run(">\nLet me see。\n\n<tool_call>\n{broken", calls, tools=TOOLS)
    assert (seen.read, seen.text) == ([">\nLet me see。\n\n<tool_call"], "Let me see。")
    assert [(form_of(call.id), call.name, call.arguments) for call in seen.calls] == [(TAGGED, "f", ARGUMENTS)] * 2
    assert seen.calls[0].id != seen.calls[1].id and seen.reply.outcome == "tool_calls"
    assert [bool(sampling.grammar) for sampling in seen.samplings] == [False, True]


def test_a_fenced_call_is_recognised_however_it_is_laid_out(run):
    seen = run('> ```json\n{\n  "name": "f",\n  "argu', f"\n{CALL}\n```", tools=TOOLS)
    assert (seen.read, seen.text) == (["> ```json"], "")
    assert [(form_of(call.id), call.arguments) for call in seen.calls] == [(FENCED, ARGUMENTS)]


@pytest.mark.parametrize(
    "text",
    [
        'See:\n```json\n{"name": "fig"}\n```\nOK',
        "a <tool> `b` <tool_calls>",
        "```json\n" + " " * 300 + "1",
        "a\n<tool_",
    ],
)
def test_what_only_resembles_a_call_is_text(run, text):
    seen = run(f">\n{text}", tools=TOOLS)
    assert (seen.text, seen.calls, seen.reply.outcome) == (text, [], "stop")


def test_a_budget_then_text_then_a_call(run):
    seen = run(">" + " hm" * 20, "> So:\n<tool_call>", f">\n{CALL}\n</tool_call>", tools=TOOLS, thinking_budget=5)
    assert seen.read[1] == f"> {seen.reasoning}\n</think> So:\n<tool_call"
    assert (seen.text, len(seen.calls)) == ("So:", 1)


def test_a_required_call_follows_the_thought(run):
    seen = run(">\nhm\n</think> No", f">\n{CALL}\n</tool_call>", tools=TOOLS, tool_choice="required", **THINK)
    assert (seen.read, seen.text, len(seen.calls)) == ([">\nhm\n</think>\n<tool_call"], "", 1)


def test_a_call_in_place_of_json(run):
    seen = run(f">\n```json\n{CALL}\n```", tools=TOOLS, response_format={"type": "json_object"})
    assert (seen.text, [call.arguments for call in seen.calls]) == ("", [ARGUMENTS])


def test_a_call_that_is_cut_off_ends_with_length(run):
    script = '>\n{"name":"f","arguments":{"a":"' + "x y " * 50
    seen = run(script, tools=TOOLS, tool_choice="required", params={"max_tokens": 40})
    assert seen.calls[0].arguments.startswith('{"a":"x y') and seen.reply.outcome == "length"


def test_scores_cover_the_text_and_nothing_else(run):
    seen = run(">\nhm\n</think>\n🦜 鸚鵡 says hi\n\nUser: x", logprobs=0, **THINK)
    assert seen.scored.decode().strip(">\n") == seen.text == "🦜 鸚鵡 says hi"
