"""The same rows from JSON, CSV and TSV, however they were saved."""

import json

import pytest

from rwkv7.cli.datafiles.fields import read_data_file
from rwkv7.errors import RequestError
from rwkv7.options.datasets import ColumnNames

ROWS = [{"question": "Café, or thé?", "answer": 'A "small"\none; black'}, {"question": "2 + 2", "answer": "4"}]
CSV = 'question,answer\n"Café, or thé?","A ""small""\none; black"\n2 + 2,4\n'
SEMICOLONS = 'question;answer\nCafé, or thé?;"A ""small""\none; black"\n2 + 2;4\n'
TABS = 'question\tanswer\nCafé, or thé?\t"A ""small""\none; black"\n2 + 2\t4\n'
SAVED = {
    "lines.jsonl": "\n".join(map(json.dumps, ROWS)),
    "compact array.json": json.dumps(ROWS),
    "indented array.txt": json.dumps(ROWS, indent=2),
    "wrapped array.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "commas.csv": CSV,
    "commas.txt": CSV,
    "Excel.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.csv": SEMICOLONS,
    "declared separator.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": TABS,
    "Unicode text.txt": TABS.encode("utf-16"),
    "title.csv": "Questions,\n,\n" + CSV,
    "padded.csv": 'question , answer,\n"Café, or thé?", "A ""small""\none; black",\n\n 2 + 2 ,4,\n,,\n',
    "joined.csv": CSV.replace("2 + 2", "\ufeffquestion,answer\n2 + 2"),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, data, encoding=None):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_data_file(tmp_path / name, encoding, ColumnNames(), "text")

    return read


@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_same_records(read, name):
    assert [row.fields for row in read(name, SAVED[name])] == ROWS


def test_a_legacy_code_page_needs_its_option(read):
    with pytest.raises(RequestError, match=r"line 2: .*--encoding"):
        read("a.csv", CSV.encode("cp1252"))
    assert [row.fields for row in read("a.csv", CSV.encode("cp1252"), "cp1252")] == ROWS
    with pytest.raises(RequestError, match="--encoding ansi-ish is not known"):
        read("a.csv", CSV, "ansi-ish")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", "Text, please\n[a]; b\n"),
        ("a.csv", "text\nText, please\n[a]; b\n"),
        ("a.csv", 'text\n"Text, please"\n[a]; b\n'),
        ("a.json", '["Text, please", "[a]; b"]'),
    ],
)
def test_one_column_of_text_is_never_split(read, name, data):
    assert [row.fields for row in read(name, data)] == [{"text": "Text, please"}, {"text": "[a]; b"}]


def test_a_row_is_named_by_the_line_that_it_starts_on(read):
    assert [row.place.rpartition(", ")[2] for row in read("a.csv", CSV)] == ["line 2", "line 4"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", "What is it?,A river\n", "no header .*--question-column"),
        ("a.csv", "question,answer\nOne, two?,Three\n", "line 2: has 3 cells"),
        ("a.csv", 'question,answer\na,b\n"Open,c\nd,e\n', "line 3: a quotation mark"),
        ("a.csv", "Answer,question,answer\na,b,c\n", "two columns are named"),
        ("a.csv", "Who?,Ada\nWhat?,text\n", "line 1: stands above the header"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b" "c"}\n]', "line 3: not valid JSON"),
        ("a.json", '[{"text": "a"}, 7]', "item 2: not a JSON object"),
        ("a.json", '[\n{"text": "a"},\n]', "Remove the comma"),
        ("a.jsonl", '// mine\n{"text": "a"}', "line 1: .*Remove the comment"),
        ("a.txt", '```json\n{"text": "a"}\n```', "code fence"),
        ("a.xlsx", "PK", "as CSV"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(read, name, data, cause):
    with pytest.raises(RequestError, match=cause):
        read(name, data)
