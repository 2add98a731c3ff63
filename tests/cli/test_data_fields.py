"""`tune` reads each layout of chat data as the conversation that it means, or refuses it by its line."""

import json

import pytest

from rwkv7.chat.messages import Message
from rwkv7.cli.datafiles.examples import read_examples
from rwkv7.errors import RequestError
from rwkv7.options.datasets import ColumnNames

USER, REPLY = {"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Ada"}
SYSTEM = {"role": "system", "content": "Be brief."}
PAIR = {"question": "Who?", "answer": "Ada"}
CLOCK = {"name": "clock", "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}}}
CALL = {"name": "clock", "arguments": {"zone": "UTC"}}


@pytest.fixture
def read(tmp_path):
    def read(line, **columns):
        (tmp_path / "data.jsonl").write_text("\n" + json.dumps(line))
        (example,) = read_examples(tmp_path / "data.jsonl", None, ColumnNames(**columns))
        return example

    return read


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


@pytest.mark.parametrize(
    "line",
    [
        {"messages": [SYSTEM, USER, REPLY], "prompt": "Who?"},
        {"Messages": json.dumps([USER, {"Role": "Assistant", "Content": "Ada"}]), "System Prompt": "Be brief."},
        {"conversations": sharegpt(("system", "Be brief."), ("human", "Who?"), ("gpt", "Ada")), "id": 1},
        {"system": "Be brief.", "instruction": "Who?", "input": "", "output": "Ada", "text": "Below is a request."},
        {"system": "Be brief.", "Query": "Who?", "RESPONSE": "Ada", "history": [], "user": "u17"},
        {"system": "Be brief.", "input": "Who?", "target": "Ada"},
        {"prompt": [SYSTEM, USER], "completion": [REPLY]},
        {"messages": [SYSTEM, USER], "answer": "Ada"},
    ],
)
def test_layouts_of_one_conversation(read, line):
    example = read(line)
    assert example.messages == (Message("system", "Be brief."), Message("user", "Who?"), Message("assistant", "Ada"))
    assert example.taught == {2}


def test_alpacas_input_and_history(read):
    example = read({"instruction": "Add.", "input": "2 and 2", "output": 4, "history": [["Who?", "Ada"]]})
    assert [message.content for message in example.messages] == ["Who?", "Ada", "Add.\n2 and 2", "4"]
    assert example.taught == {1, 3}


def test_named_columns_come_before_the_usual_names(read):
    line = {"Frage": "Who?", "question": "Wer?", "chosen": "Ada", "answer": "Bob", "why": "Hm."}
    example = read(line, question="frage", answer="Chosen", thought="why")
    assert example.messages == (Message("user", "Who?"), Message("assistant", "Ada", reasoning="Hm."))
    assert read(line, text="answer").text == "Bob"
    with pytest.raises(RequestError, match="--system-column: nothing has a value for 'sytem'"):
        read(line, system="sytem")


@pytest.mark.parametrize(
    "line",
    [
        *({"messages": [USER, REPLY | {name: "Hm."}]} for name in ("reasoning_content", "reasoning", "Thinking")),
        {"messages": [USER, REPLY | {"content": "<think>\nHm.\n</think>\nAda"}]},
        PAIR | {"Complex_CoT": "Hm."},
    ],
)
def test_a_thought_under_any_usual_name(read, line):
    assert read(line).messages[1].reasoning == "Hm."


@pytest.mark.parametrize(
    "line",
    [
        *({"messages": [USER, REPLY | mark, USER, REPLY]} for mark in ({"weight": 0}, {"train": False}, {"loss": 0})),
        {"prompt": [USER, REPLY, USER], "completion": [REPLY]},
    ],
)
def test_a_reply_that_is_only_read(read, line):
    assert read(line).taught == {3}


@pytest.mark.parametrize(
    "line",
    [
        {
            "conversations": sharegpt(("human", "Time?"), ("function_call", json.dumps(CALL)), ("observation", "12")),
            "tools": json.dumps([CLOCK]),
        },
        {
            "messages": [USER, {"role": "assistant", "function_call": CALL}, {"role": "function", "content": "12"}],
            "functions": [CLOCK],
        },
    ],
)
def test_tools_and_calls(read, line):
    example = read(line)
    (tool,), (call,) = example.tools, example.messages[1].tool_calls
    assert (tool.name, tool.parameters) == ("clock", CLOCK["parameters"])
    assert (call.name, json.loads(call.arguments)) == ("clock", {"zone": "UTC"})
    assert (example.messages[2], example.taught) == (Message("tool", "12"), {1})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (PAIR | {"solution": "Bob"}, 'both "answer" and "solution": choose one with --answer-column'),
        (PAIR | {"Answer": "Bob"}, "two fields named"),
        ({"prompt": "Who?", "chosen": "Ada", "rejected": "Bob"}, "no answer.*'chosen'.*--answer-column"),
        ({"text": "Who?", "answer": "Ada"}, "--question-column"),
        ({"text": "Who?", "system": "Be brief."}, "system text would be ignored"),
        (PAIR | {"label": False}, "bad example"),
        (PAIR | {"weight": 2}, "weight would be ignored"),
        (PAIR | {"deepseek_reasoning": "Hm."}, "deepseek_reasoning would be ignored"),
        (PAIR | {"images": ["a.png"]}, "only text"),
        ({"prompt": "User: Who?\n\nAssistant:", "completion": " Ada"}, "role labels"),
        ({"messages": [USER | {"weight": 1}, REPLY]}, "only assistant messages"),
        ({"messages": [{"role": "user", "contents": "Who?"}, REPLY]}, r"messages\[0\].content"),
        ({"messages": [USER, REPLY | {"masked": True}]}, r"messages\[1\].masked would be ignored"),
        ({"messages": [USER, REPLY | {"thinking": "a", "thought": "b"}]}, "two different thoughts"),
        ({"messages": [USER, REPLY | {"content": "<think>Hm."}]}, "without </think>"),
        ({"messages": [USER, REPLY, USER, REPLY | {"content": "", "reasoning": "Hm."}]}, "empty reply"),
    ],
)
def test_a_line_that_cannot_be_learnt_as_it_is_meant(read, line, cause):
    with pytest.raises(RequestError, match=f"line 2: .*{cause}"):
        read(line)
