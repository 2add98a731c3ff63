"""The tokens that tuning reads, against those that serving feeds the model."""

from contextlib import closing
from random import Random

import pytest
import torch
from generations import chat
from random_model import write_random_model

from rwkv7.chat.template import TEMPLATES
from rwkv7.errors import RequestError
from rwkv7.model.training.objective import Sample
from rwkv7.options.engine import EngineOptions
from rwkv7.service.service import Service
from rwkv7.tuning.batches import hold_out, pack, shuffled_batches
from rwkv7.tuning.examples import Example, parse_conversation
from rwkv7.tuning.samples import to_samples
from rwkv7.weights.tokenizer import ByteTokenizer

TOOLS = [{"type": "function", "function": {"name": "clock", "description": "Tell the time"}}]
CALL = {"id": "call_1", "type": "function", "function": {"name": "clock", "arguments": "{ }"}}
MESSAGES = [
    {"role": "system", "content": "Be brief.\r\n\r\nVery."},
    {"role": "user", "content": " Hi\n\n\nthere\0 "},
    {"role": "assistant", "content": "你好。"},
    {"role": "user", "content": [{"type": "text", "text": "Time?"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "noon", "tool_call_id": "call_1"},
    {"role": "tool", "content": "12:00", "tool_call_id": "call_1"},
    {"role": "assistant", "content": "<think>It said noon.</think>\nNoon.\n\nExactly."},
    {"role": "user", "content": "Thanks"},
    {"role": "assistant", "content": "Welcome.", "reasoning_content": "Be kind."},
    {"role": "user", "content": "Never answered"},
]
REPLIES = [2, 4, 7, 9]
CALLED = '<tool_call>\n{"name":"clock","arguments":{}}\n</tool_call>'
WRITTEN = {
    "g1": [
        "> 你好。",
        f">\n{CALLED}",
        ">\nIt said noon.\n</think> Noon.\n\nExactly.",
        ">\nBe kind.\n</think> Welcome.",
    ],
    "world": [" 你好。", f" {CALLED}", " Noon.\n\nExactly.", " Welcome."],
}


def without_thoughts(messages):
    plain = {7: "Noon.\n\nExactly.", 9: "Welcome."}
    return [{"role": "assistant", "content": plain[i]} if i in plain else each for i, each in enumerate(messages)]


def samples_of(fields, template="g1", tokenizer=None, longest=4096):
    if "text" in fields:
        example = Example("line 1", fields["text"])
    else:
        example = parse_conversation("line 1", fields["messages"], fields.get("tools"))
    return to_samples([example], TEMPLATES[template], tokenizer or ByteTokenizer(), longest)[0]


@pytest.mark.parametrize(("template", "vocab"), [("g1", 65536), ("world", 256)])
def test_each_reply_follows_the_prompt_that_serving_would_give(tmp_path, template, vocab):
    model = write_random_model(tmp_path / "model.pth", layers=1, width=64, vocab=vocab)
    torch.save({"blocks.0.att.time_state": torch.zeros(1, 64, 64)}, state := tmp_path / "state.pth")
    options = EngineOptions(
        model=str(model), template=template, device="cpu", max_batch=1, states=(("tuned", str(state)),)
    )
    with closing(Service.load(options)) as service:
        prompts, tokenizer = [], service.engine.tokenizer
        for index in REPLIES:
            options = {"tools": TOOLS, "reasoning_effort": "medium" if template == "g1" and index > 4 else None}
            generation = chat(service, MESSAGES[:index], state="tuned", **options)
            prompts.append(generation.engine_requests[0].prompt)

    messages = MESSAGES if template == "g1" else without_thoughts(MESSAGES)
    samples = samples_of({"messages": messages, "tools": TOOLS}, template, tokenizer)
    assert [sample.tokens[: sample.given] for sample in samples] == list(map(list, prompts))
    written = [tokenizer.decode(sample.tokens[sample.given :]) for sample in samples]
    assert written == [f"{text}\n\nUser:" for text in WRITTEN[template]]


def test_a_thought_is_refused_where_the_template_has_none():
    with pytest.raises(RequestError, match="line 1: has a thought"):
        samples_of({"messages": MESSAGES}, "world")


def test_a_reply_of_weight_zero_is_only_read():
    messages = [MESSAGES[1], MESSAGES[2] | {"weight": 0}, MESSAGES[8], {"role": "assistant", "content": "Bye"}]
    ((tokens, given),) = samples_of({"messages": messages})
    assert bytes(tokens[:given]).decode().endswith("Assistant: 你好。\n\nUser: Thanks\n\nAssistant: <think></think")
    assert bytes(tokens[given:]) == b"> Bye\n\nUser:"


def test_a_long_text_is_split_so_that_every_token_but_the_first_is_predicted_once():
    samples = samples_of({"text": "abcdefgh"}, longest=3)
    assert [(bytes(tokens), given) for tokens, given in samples] == [(b"abcd", 1), (b"defg", 1), (b"gh\0", 1)]


def test_a_conversation_is_learnt_whole_or_refused():
    whole = samples_of({"messages": MESSAGES})
    needed = max(len(sample.tokens) for sample in whole) - 1
    assert samples_of({"messages": MESSAGES}, longest=needed) == whole
    with pytest.raises(RequestError, match=f"line 1: .*--batch-tokens {needed},"):
        samples_of({"messages": MESSAGES}, longest=needed - 1)


@pytest.mark.parametrize(("examples", "asked", "expected"), [(9, None, 0), (25, None, 2), (1200, None, 100), (3, 2, 2)])
def test_an_example_and_its_copies_are_held_out_wholly_or_not_at_all(examples, asked, expected):
    groups = [[Sample([example, turn], 1) for turn in range(2)] for example in range(examples)] * 2
    training, held_out = hold_out(groups, asked, Random(0))
    assert sorted(training + held_out) == sorted(sample for group in groups for sample in group)
    assert len(held_out) == 4 * expected
    assert not {sample.tokens[0] for sample in training} & {sample.tokens[0] for sample in held_out}


def test_a_pass_holds_every_sample_once_in_batches_that_fit():
    samples = [Sample([size] * (size + 1), 1) for size in (40, 50, 60, 70, 300, 33, 34)]
    sizes = [[sample.predicted for sample in batch] for batch in pack(samples, 130)]
    assert sizes == [[40, 50], [60, 70], [300], [33, 34]]
    drawn = (sample for batch in shuffled_batches(samples, 130, Random(0)) for sample in batch)
    first, second = ([next(drawn) for _ in samples] for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(samples)
