"""The programs in examples/, as a user runs them, on the demo model."""

import csv
import re
import subprocess
import sys
from pathlib import Path

import pytest
from server import environment, serve

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(folder, program, *arguments):
    command = [sys.executable, "-P", EXAMPLES / program, *arguments, "--model", "demo"]
    variables = environment(no_proxy="127.0.0.1")
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_label_a_csv_file(tmp_path):
    (tmp_path / "in.csv").write_text('\ufeffid,text\n1,"Cheap, and good"\n2,"It broke.\nTwice."\n3,Café\n', "utf-8")
    run(tmp_path, "label_csv.py", "in.csv", "out.csv")
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"] for row in rows] == ["Cheap, and good", "It broke.\nTwice.", "Café"]
    assert {row["sentiment"] for row in rows} <= {"positive", "neutral", "negative"}
    assert {row["mentions_price"] for row in rows} <= {"True", "False"}


def test_ask_many_questions_of_a_document(tmp_path):
    (tmp_path / "notes.txt").write_text("A river is a large natural stream of water. " * 60 + "My name is Ada.")
    questions = ["What is my name?", "What is a king?", "What is a chair?"]
    output = run(tmp_path, "ask_document.py", "notes.txt", *questions)
    first, *others = map(int, re.findall(r"\((\d+) tokens read\)", output))
    assert first > 600 and len(others) == 2 and max(others) < 30
    assert "A chair is" in output


def test_tune_a_state_and_use_it_on_a_running_server(tmp_path):
    with serve("demo") as server:
        arguments = EXAMPLES / "pirate.jsonl", "What is a mountain?", "--url", server.url
        output = run(tmp_path, "tune_and_upload.py", *arguments)
    assert "untuned: A mountain is" in output and "pirate: Ahoy!" in output
