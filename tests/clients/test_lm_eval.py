"""lm-eval's `local-completions`, as a command, offline, on tasks in local files."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
from server import environment

pytestmark = [
    pytest.mark.clients,
    pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="needs lm-eval, from the `clients` extra"),
]

ANSWERS = [" a large natural stream of water.", " a small bird.", " 🦜"]
QUESTIONS = [
    {"context": f"User: What is a {word}?\n\nAssistant: A {word} is", "choices": ANSWERS, "right": right}
    for word, right in [("river", 0), ("wren", 1), ("river", 2)]
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "context",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "context",
        "doc_to_target": "{{choices[right]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 30},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def evaluate(url, folder, variables):
    """Each task's results, and what the model gave for each of its questions."""
    data = folder / "questions.jsonl"
    data.write_text("\n".join(map(json.dumps, QUESTIONS)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **source, **task}))
    command = [sys.executable, "-P", "-m", "lm_eval", "--model", "local-completions", "--batch_size", "4"]
    command += ["--model_args", f"model=demo,base_url={url}/v1/completions,tokenizer_backend=remote"]
    command += ["--tasks", ",".join(str(folder / f"{name}.yaml") for name in TASKS)]
    command += ["--log_samples", "--output_path", "out"]
    env = environment(**variables, HF_HOME=os.fspath(folder))
    run = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300, check=False)
    assert run.returncode == 0, run.stderr[-3000:]
    samples = {name: next(folder.rglob(f"samples_{name}_*")).read_text().splitlines() for name in TASKS}
    given = {name: [json.loads(line)["filtered_resps"] for line in lines] for name, lines in samples.items()}
    return json.loads(next(folder.rglob("results_*")).read_text())["results"], given


def score(judge, context, continuation):
    """The log-probability of the continuation, and whether greedy decoding writes it."""
    start, tokens = len(judge.encode(context)), judge.encode(context + continuation)
    rows, wanted = judge.logprobs([0, *tokens])[start:-1], tokens[start:]
    return rows[range(len(wanted)), wanted].sum().item(), rows.argmax(-1).tolist() == wanted


def test_its_scores_are_those_of_the_official_package(server, judge, tmp_path, quiet_environment):
    results, given = evaluate(server.url, tmp_path, quiet_environment)
    right = 0
    for question, chosen, (read,), (written,) in zip(QUESTIONS, *given.values(), strict=True):
        direct = [score(judge, question["context"], answer) for answer in ANSWERS]
        assert [float(logprob) for logprob, _ in chosen] == pytest.approx([each[0] for each in direct], abs=1e-3)
        assert [str(greedy) for _, greedy in chosen] == [str(each[1]) for each in direct]
        assert float(read) == pytest.approx(score(judge, "", question["context"])[0], abs=1e-3)
        assert written and score(judge, question["context"], written)[1]
        right += direct.index(max(direct)) == question["right"]
    assert 0 < right < len(QUESTIONS) and results["choose"]["acc,none"] == pytest.approx(right / len(QUESTIONS))
