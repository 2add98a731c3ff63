"""`rwkv7 generate --input`, in this process, with one model loaded for all the runs."""

import asyncio
import json
import os
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
from generations import chat, complete
from openai.types.chat import ChatCompletion
from scripted_engine import ScriptedEngine
from typer.testing import CliRunner

from rwkv7 import SamplingParams
from rwkv7.chat.template import TEMPLATES
from rwkv7.cli import app
from rwkv7.cli.batch.input import BatchRequest
from rwkv7.cli.batch.run import run_in_order
from rwkv7.cli.datafiles.rows import DataRow
from rwkv7.errors import EngineError, RequestError
from rwkv7.options.engine import EngineOptions
from rwkv7.service.service import Service

PROMPTS = "A river is\nThe café\nA dog is\n"
OPTIONS = EngineOptions(model="demo", device="cpu", dtype="float32", max_batch=2)
QUESTION = [{"role": "user", "content": "What is a river?"}]


@pytest.fixture(scope="module")
def service():
    with closing(Service.load(OPTIONS)) as service:
        yield service


@pytest.fixture
def loads(service, monkeypatch, tmp_path):
    """One entry for each time that the command asked for a model."""
    loads = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Service, "load", lambda *arguments, **named: loads.append(arguments) or service)
    monkeypatch.setattr(service, "close", lambda: None)
    return loads


@pytest.fixture
def run(loads):
    def run(text, *options, source="in.txt", target="out.jsonl"):
        Path(source).write_bytes(text if isinstance(text, bytes) else text.encode())
        arguments = ["generate", "--input", source, "--max-tokens", "4", "--seed", "1", *options]
        result = CliRunner().invoke(app, arguments + (["--output", target] if target else []), catch_exceptions=False)
        assert result.exit_code == 0 and "\x1b" not in result.stderr, result.stderr
        return result.stdout_bytes or Path(target).read_bytes()

    return run


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def parsed(output):
    return [json.loads(line) for line in output.decode().splitlines()]


def test_each_result_is_that_of_its_prompt_alone(run, service):
    lines = [
        {"id": "long", "prompt": "A river is", "max_tokens": 30.0, "ignore_eos": True, "messages": None},
        {"messages": QUESTION, "max_tokens": 20, "temperature": 0, "text": "mine"},
        {"prompt": [5, 6, 7], "seed": 2, "top_p": None},
        *({"prompt": f"The {word}", "note": "\u2028\ud83d"} for word in ("dog", "café", "sun", "sea", "dog")),
    ]
    jobs = [
        complete(service, ["A river is"], SamplingParams(max_tokens=30, seed=1, ignore_eos=True)),
        chat(service, QUESTION, SamplingParams(max_tokens=20, temperature=0)),
        complete(service, [[5, 6, 7]], SamplingParams(max_tokens=4, seed=2)),
        *(complete(service, [line["prompt"]], SamplingParams(max_tokens=4, seed=1)) for line in lines[3:]),
    ]
    assert parsed(run(json_lines(*lines))) == [
        {
            "format": 1,
            "index": index,
            "input": line,
            "options": {"max_tokens": 4, "seed": 1},
            "model": "demo",
            "fingerprint": service.engine.fingerprint,
            "text": reply.text,
            "finish_reason": reply.finish_reason,
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": len(reply.token_ids),
        }
        for index, (line, reply) in enumerate(zip(lines, (generation.wait()[0] for generation in jobs), strict=True))
    ]


def test_plain_text_as_chat_messages_to_standard_output(run):
    results = parsed(run("What is a river?\nMy name is Ada.", "--chat", "--max-tokens", "30", target=None))
    assert "stream of water" in results[0]["text"] and "Ada" in results[1]["text"]


def test_a_file_from_windows_gives_the_same_bytes(run):
    as_json = json_lines(*({"prompt": prompt} for prompt in PROMPTS.splitlines()))
    clean = run(PROMPTS)
    for number, text in enumerate((PROMPTS, as_json)):
        assert run(text.replace("\n", " \r\n\r\n").rstrip().encode("utf-16"), target=f"{number}.jsonl") == clean


def test_questions_in_any_layout_are_answered_as_a_chat(run):
    (expected,) = parsed(run(json_lines({"messages": QUESTION, "max_tokens": 9, "ignore_eos": True}), target=None))
    turns = [{"from": "human", "value": "What is a river?"}, {"from": "gpt", "value": "Wet."}]
    for text, source, options in [
        ("ID;Question;Max tokens;ignore_eos\n7;What is a river?;9;TRUE\n", "in.csv", []),
        ("Frage\tmax_tokens\nWhat is a river?\t9.0\n", "in.tsv", ["--question-column", "frage"]),
        (json.dumps([{"instruction": "What is a river?", "output": "Wet.", "max_tokens": 9}]), "in.json", []),
        (json_lines({"conversations": turns, "max_completion_tokens": 9}), "in.jsonl", []),
    ]:
        (result,) = parsed(run(text, *options, source=source, target=None))
        assert (result["text"], result["prompt_tokens"]) == (expected["text"], expected["prompt_tokens"]), source


def test_a_line_takes_the_fields_of_http(run):
    tools = [{"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}}}]
    colour = {"type": "json_schema", "json_schema": {"name": "colour", "schema": {"enum": ["red"]}}}
    lines = [
        {
            "messages": QUESTION,
            "tools": tools,
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "max_tokens": 60,
        },
        {"messages": QUESTION, "response_format": colour, "max_tokens": 20},
        {"prompt": "A river is", "n": 2, "logit_bias": {"70": 100}, "return_token_ids": True},
        {"prompt": "A river is", "logprobs": 1, "echo": True},
    ]
    called, formatted, biased, echoed = parsed(run(json_lines(*lines)))
    assert called["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "clock"
    assert json.loads(formatted["text"]) == "red"
    assert ([choice["token_ids"] for choice in biased["choices"]], biased["completion_tokens"]) == ([[70] * 4] * 2, 8)
    assert echoed["choices"][0]["text"] == "A river is" + echoed["text"] and echoed["choices"][0]["logprobs"]


def test_without_a_limit_a_prompt_gets_256_tokens(loads):
    Path("in.jsonl").write_text(json_lines({"prompt": "A", "ignore_eos": True, "logit_bias": {"70": 100}}))
    result = CliRunner().invoke(app, ["generate", "--input", "in.jsonl"], catch_exceptions=False)
    assert parsed(result.stdout_bytes)[0]["completion_tokens"] == 256


def test_a_run_with_stops_and_biases_is_resumed(run):
    options = ["--stop", "zz", "--logit-bias", "70=1.5", "--stop-token-ids", "9"]
    assert run("A", *options) == run("A", *options)


def openai_batch(*requests):
    lines = ({"method": "POST", "url": url, "body": body} for url, body in requests)
    return json_lines(*({"custom_id": f"q{n}"} | line for n, line in enumerate(lines)))


def test_openais_batch_file_gives_openais_output_with_an_error_for_each_bad_line(run):
    chat = {"model": "gpt-4o-mini", "messages": QUESTION, "max_completion_tokens": 20, "temperature": 0}
    text = openai_batch(
        ("/v1/chat/completions", chat),
        ("/v1/chat/completions", chat | {"top_p": 2}),
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/completions", {"prompt": [10**6]}),
        ("/v1/completions", {"prompt": "A river is"}),
        ("/v1/responses", {"input": "What is a river?"}),
    )
    lines = parsed(run(text))
    assert all(line.keys() == {"id", "custom_id", "response", "error"} for line in lines)
    assert [line["custom_id"] for line in lines] == [f"q{n}" for n in range(6)]
    assert [line["response"]["status_code"] for line in lines] == [200, 400, 400, 400, 200, 200]
    assert [line["error"] is None for line in lines] == [True, False, False, False, True, True]
    bodies = [line["response"]["body"] for line in lines]
    assert "stream of water" in ChatCompletion.model_validate(bodies[0]).choices[0].message.content
    assert [body["error"]["param"] for body in bodies[1:4]] == ["top_p", "url", "prompt"]
    assert [body["object"] for body in bodies[4:]] == ["text_completion", "response"]


def test_openais_output_is_resumed_only_for_the_same_run(run):
    text = openai_batch(*(("/v1/completions", {"prompt": prompt}) for prompt in PROMPTS.splitlines()))
    first, second, _ = run(text).splitlines(keepends=True)
    Path("out.jsonl").write_bytes(first + second[:-9])
    resumed = run(text)
    assert resumed.startswith(first) and [line["custom_id"] for line in parsed(resumed)] == ["q0", "q1", "q2"]
    with pytest.raises(RequestError, match="other input"):
        run(text.replace("river", "lake"))
    with pytest.raises(RequestError, match="other options"):
        run(text, "--seed", "2")
    with pytest.raises(RequestError, match=r"line 2: custom_id 'q0' is also that of in\.txt, line 1"):
        run(text.replace("q1", "q0"))
    Path("out.jsonl").write_bytes(first.replace(b'"req_', b'"req_0'))
    with pytest.raises(RequestError, match="other weights"):
        run(text)


@pytest.mark.skipif(sys.platform == "win32", reason="has no file modes")
def test_the_output_is_private_but_a_refused_file_keeps_its_mode(run):
    run(PROMPTS)
    assert Path("out.jsonl").stat().st_mode & 0o077 == 0
    Path("out.jsonl").chmod(0o644)
    with pytest.raises(RequestError, match="other input"):
        run("Another")
    assert Path("out.jsonl").stat().st_mode & 0o777 == 0o644
    run(PROMPTS)
    assert Path("out.jsonl").stat().st_mode & 0o077 == 0


def run_scripted(engine, prompts, window):
    service = Service(engine, TEMPLATES["g1"])
    tasks = [BatchRequest(DataRow(f"line {n}", {"prompt": prompt}), None) for n, prompt in enumerate(prompts, start=1)]

    def prepare(task):
        return complete(service, [task.row.fields["prompt"]]), None

    answers = []
    asyncio.run(run_in_order(tasks, prepare, window, lambda outcome: None, answers.append))
    return [answer.replies[0].text for answer in answers]


def test_a_long_reply_holds_up_no_other_prompt():
    engine = ScriptedEngine()
    prompts = list(map(str, range(20)))
    open_counts = []

    def answer():
        slow = engine.held.get(timeout=30)
        for count in range(19):
            request_id = engine.held.get(timeout=30)
            open_counts.append(len(engine.generating) - count)
            engine.send(request_id, 0, str(count + 1), "stop")
        engine.send(slow, 0, "0", "stop")

    threading.Thread(target=answer, daemon=True).start()
    assert run_scripted(engine, prompts, 3) == prompts
    assert max(open_counts) <= 3


def test_a_failed_request_is_named_and_the_others_are_cancelled():
    engine = ScriptedEngine()

    def fail():
        engine.held.get(timeout=30)
        engine.send(engine.held.get(timeout=30), None, "", error=EngineError("not finite"))

    threading.Thread(target=fail, daemon=True).start()
    with pytest.raises(EngineError, match="line 2: not finite"):
        run_scripted(engine, ["a", "a"], 2)
    assert engine.cancelled.qsize() == 2


def test_a_run_goes_on_from_wherever_its_output_was_cut(run):
    whole = run(PROMPTS)
    first_end, accent = whole.index(b"\n"), whole.index("é".encode())
    for length in (0, 5, first_end - 5, first_end, first_end + 1, accent + 1, len(whole) - 1, len(whole)):
        Path("out.jsonl").write_bytes(whole[:length])
        assert run(PROMPTS) == whole, length


def test_results_of_the_first_format_are_kept_and_added_to(run):
    stored = (
        b'{"format": 1, "index": 0, "input": {"prompt": "A river is"}, "options": {"max_tokens": 4, "seed": 1}, '
        b'"model": "demo", "text": "kept", "finish_reason": "length", "prompt_tokens": 5, "completion_tokens": 4}\n'
    )
    Path("out.jsonl").write_bytes(stored)
    assert run(PROMPTS) == stored + run(PROMPTS, target="fresh.jsonl").partition(b"\n")[2]


@pytest.mark.parametrize(
    ("text", "options", "change", "cause"),
    [
        (PROMPTS.replace("The", "\nA"), [], bytes, "its line 2 does not answer in.txt, line 3"),
        ("A river is", [], bytes, "more results than there are prompts"),
        ("Another", [], lambda old: old.partition(b"\n")[0], "other input"),
        (PROMPTS, ["--temperature", "0"], bytes, "made with the options"),
        (PROMPTS, ["--chat"], bytes, "made with the options"),
        (PROMPTS, [], lambda old: old.replace(b'"demo"', b'"big"')[:-9], "model 'big', not 'demo'"),
        (PROMPTS, [], lambda old: old.replace(b'"fingerprint": "', b'"fingerprint": "0')[:-9], "other weights"),
        (PROMPTS, [], lambda old: old.partition(b"\n")[2], "line 1 holds result 1"),
        (PROMPTS, [], lambda old: old.replace(b'"format": 1', b'"format": 2'), "newer release"),
        (PROMPTS, [], lambda old: old + b"a note", "line 4 is not a result"),
        (PROMPTS, [], lambda old: b"a thesis without a last newline", "line 1 is not a result"),
        (PROMPTS, [], lambda old: b'{"index": 0, "text": "other"}\n', "line 1 is not a result"),
        (PROMPTS, [], lambda old: b"\x89PNG\r\n\x1a\n", "line 1 is not a result"),
    ],
)
def test_any_other_output_is_refused_and_left_alone(run, text, options, change, cause):
    Path("out.jsonl").write_bytes(before := change(run(PROMPTS)))
    with pytest.raises(RequestError, match=cause):
        run(text, *options)
    assert Path("out.jsonl").read_bytes() == before


def test_the_input_is_never_the_output(run):
    Path("in.txt").touch()
    os.link("in.txt", "alias")
    for target in ("in.txt", "./in.txt", "alias"):
        with pytest.raises(RequestError, match="is the input file"):
            run(PROMPTS, target=target)
    assert Path("in.txt").read_bytes() == PROMPTS.encode()


@pytest.mark.skipif(sys.platform != "linux", reason="needs flock and /dev/full")
def test_an_output_that_cannot_be_written(run):
    import fcntl

    with open("out.jsonl", "wb") as held, pytest.raises(RequestError, match="Another run is writing"):
        fcntl.flock(held, fcntl.LOCK_EX)
        run(PROMPTS)
    for target, cause in (("/dev/full", "No space left"), ("missing/out.jsonl", "No such file"), (".", "directory")):
        with pytest.raises(RequestError, match=f"Cannot write .*{cause}"):
            run(PROMPTS, target=target)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a"', "not valid JSON .* column 15"),
        ('{"prompt": "a"}{"prompt": "b"}', "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ('{"prompt": "a", "top_p": Infinity}', "no Infinity"),
        ('"a"', "not a JSON object"),
        ('{"promt": "a"}', "no prompt.*'promt'.*--text-column"),
        ('{"prompt": "a", "messages": [{"role": "user", "content": "a"}]}', "both"),
        ('{"instruction": "Summarise", "text": "a"}', 'both a question and "text"'),
        ('{"prompt": "a", "format": "short"}', "format must be .*rename it"),
        ('{"prompt": 7}', "must be a string"),
        ('{"prompt": "a", "system": "b"}', "--chat"),
        ('{"prompt": "a", "reasoning_effort": "high"}', "reasoning_effort needs a chat"),
        ('{"question": "a", "suffix": "b"}', "suffix needs a prompt"),
        ('{"prompt": "a", "state": "Ohio"}', "--state"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', r"messages\[0\].role"),
        ('{"prompt": "a", "top_p": 2}', "top_p"),
        ('{"prompt": "a", "session_id": "ada"}', "only over HTTP"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_reported_before_the_model_loads(run, loads, line, cause):
    with pytest.raises(RequestError, match=f"in.txt, line 3: .*{cause}"):
        run(f'{{"prompt": "a"}}\n\n{line}\n')
    assert not loads and not Path("out.jsonl").exists()


def test_near_misses_are_not_run_as_plain_text(run):
    for text, source in (("{'prompt': 'a'}", "in.txt"), ('[{"prompt": "a"},]', "in.txt"), ("a", "in.jsonl")):
        with pytest.raises(RequestError, match=r"line 1: not .*JSON"):
            run(text, source=source)
    with pytest.raises(RequestError, match="not a text file"):
        run("PK", source="in.XLSX")
    with pytest.raises(RequestError, match="holds no prompts"):
        run("\ufeff\r\n")


def test_a_token_outside_the_vocabulary_is_reported_by_its_line(run):
    with pytest.raises(RequestError, match="line 2: prompt must hold token ids"):
        run(json_lines({"prompt": "a"}, {"prompt": [10**6]}))
