"""Replies in parts, from scripted output that is split into tokens in many ways."""

import functools
import json
import random
from types import SimpleNamespace

import pytest
from generations import chat
from scripted_engine import ScriptedEngine

from rwkv7 import SamplingParams
from rwkv7.chat.options import ReplyOptions
from rwkv7.chat.reply_parser import new_reply
from rwkv7.chat.reply_plan import plan_reply
from rwkv7.chat.template import TEMPLATES
from rwkv7.chat.tools import FENCED, TAGGED, form_of, parse_tools
from rwkv7.engine.messages import EngineRequest, Logprobs
from rwkv7.engine.sequence import Sequence
from rwkv7.service.service import Service
from rwkv7.weights.tokenizer import ByteTokenizer
from rwkv7.weights.world import world_tokenizer

world = functools.cache(world_tokenizer)
WRITTEN, FED = Logprobs(-1.0, ()), Logprobs(-2.0, ())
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
        options = ReplyOptions(**options)
        plan = plan_reply(TEMPLATES["g1"], options, parse_tools(options.tools), SamplingParams(**params or {}))
        reply, sampling = new_reply(0, 1, plan, tokenizer), plan.first
        seen = SimpleNamespace(reply=reply, read=[], samplings=[], reasoning="", text="", calls=[], ids=[], scores=[])
        context, fed = [], 0
        for script in scripts:
            seen.samplings.append(sampling)
            sequence = Sequence(0, EngineRequest([0], sampling))
            sequence.prompt_logprobs = [Logprobs(-9.0, ()), *[FED] * fed] if fed else None
            for token in [*encode(script), 0]:
                scores = None if sampling.logprobs is None else WRITTEN
                over = reply.add(sequence.append_token(token, tokenizer.pieces, scores, merge=False))
                take_parts(reply, seen)
                if over:
                    break
            if reply.follow_up:
                token_ids, sampling, fed = reply.follow_up
                context += token_ids
                seen.read.append(tokenizer.decode(context))
        assert reply.finish_reason and len(seen.read) == len(scripts) - 1
        assert (seen.reasoning, seen.text, seen.calls) == (reply.reasoning, reply.text, list(reply.tool_calls))
        assert seen.ids == reply.token_ids and seen.ids[: len(context)] == context
        seen.all = tokenizer.decode(seen.ids)
        seen.fed = tokenizer.decode([token for token, scores in seen.scores if scores == FED])
        return seen

    return run


def take_parts(reply, seen):
    seen.reasoning += reply.take_reasoning()
    seen.text += reply.take_text()
    seen.ids += reply.take_tokens()
    seen.scores += reply.take_scores()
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
    assert seen.text == "Done" and 6 <= seen.reply.reasoning_tokens <= 9  # less the start of a character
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
    seen = run(f">\n```json\n{CALL}", f"\n{CALL}\n```", tools=TOOLS, response_format={"type": "json_object"})
    assert (seen.text, [call.arguments for call in seen.calls]) == ("", [ARGUMENTS])


def test_a_call_that_is_cut_off_ends_with_length(run):
    script = '>\n{"name":"f","arguments":{"a":"' + "x y " * 50
    seen = run(script, tools=TOOLS, tool_choice="required", params={"max_tokens": 40})
    assert seen.calls[0].arguments.startswith('{"a":"x y') and seen.reply.outcome == "length"


def test_ids_and_scores_cover_the_thought_the_text_and_the_stop(run):
    script = ">\nhm\n</think>\n🦜 鸚鵡 says hi\n\nUser:"
    seen = run(script, logprobs=0, **THINK)
    assert (seen.all, seen.text, seen.fed) == (script, "🦜 鸚鵡 says hi", "")
    assert [token for token, _ in seen.scores] == seen.ids


def test_ids_and_scores_cover_what_was_fed_and_the_calls(run):
    call = f">\n{CALL}\n</tool_call>"
    seen = run(">" + " hm" * 20, "> So:\n<tool_call>", call, tools=TOOLS, thinking_budget=5, logprobs=0)
    assert seen.all == f"> {seen.reasoning}\n</think> So:\n<tool_call{call}"
    assert seen.fed == "\n</think"
    assert [token for token, _ in seen.scores] == seen.ids


@pytest.mark.parametrize("limit", range(6, 20))
def test_fed_tokens_count_towards_max_tokens(limit):
    engine = ScriptedEngine([">" + " hm" * 20, "> " + "yes " * 20])
    options, question = ReplyOptions(thinking_budget=5), [{"role": "user", "content": "Hi"}]
    (reply,) = chat(
        Service(engine, TEMPLATES["g1"]), question, SamplingParams(max_tokens=limit), **vars(options)
    ).wait()
    assert reply.outcome == "length"
    assert len(reply.token_ids) == (limit if limit > 5 + len("\n</think") else 5)


def test_min_tokens_counts_across_requests_and_spares_calls(run):
    scripts = ">" + " hm" * 20, "> So:\n<tool_call>", f">\n{CALL}\n</tool_call>"
    seen = run(*scripts, tools=TOOLS, thinking_budget=5, params={"min_tokens": 90, "max_tokens": 200})
    thought, text, calls = seen.samplings
    assert (thought.min_tokens, calls.min_tokens) == (90, 0)
    assert text.max_tokens - text.min_tokens == 200 - 90 and text.min_tokens < 90 - 5


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}])
def test_stop_strings_wait_for_min_tokens(run, options):
    text = "a\n" + "b c " * 10
    assert run(f"> {text}\nd", params={"stop": "\n", "min_tokens": 8}, **options).text == text


@pytest.mark.parametrize("text", ["  a", "\n", "<b>", "```json\n1"])
@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}])
def test_text_in_a_format_keeps_its_first_characters(run, text, options):
    assert run(f"> {text}", response_format={"type": "choice", "choice": [text]}, **options).text == text


@pytest.mark.parametrize("name", ['say "hi"', "a b\\", "天气", "x" * 300])
def test_a_tool_may_have_any_name(run, name):
    call = json.dumps({"name": name, "arguments": {}}, separators=(",", ":"), ensure_ascii=False)
    seen = run(f"> ```json\n{call}", f"\n{call}\n```", tools=[{"function": {"name": name}}])
    assert [(call.name, call.arguments) for call in seen.calls] == [(name, "{}")]
