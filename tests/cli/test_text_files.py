"""Text files as people save them."""

import codecs

import pytest

from rwkv7.cli.datafiles.text import read_text, split_lines
from rwkv7.errors import RequestError

LINES = ["café", "河 \u2028\x0c\x85 is one line", "🙂"]
TEXT = "".join(f"{line}\n" for line in LINES)
WINDOWS = TEXT.replace("\n", "\r\n")
SAME_TEXT = {
    "plain": TEXT.encode(),
    "Notepad": WINDOWS.encode("utf-8-sig"),
    "PowerShell": codecs.BOM_UTF16_LE + WINDOWS.encode("utf-16-le"),
    "big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "UTF-16 without a mark": TEXT.encode("utf-16-le"),
    "UTF-32": TEXT.encode("utf-32"),
    "carriage returns": TEXT.replace("\n", "\r").encode(),
    "converted twice": WINDOWS.replace("\n", "\r\n").encode(),
}
SAME_LINES = {
    "no last newline": TEXT.rstrip("\n").encode(),
    "blank lines and spaces": ("\n" + TEXT.replace("\n", " \t\n\n \xa0\n ")).encode(),
    "joined by cat": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
}


def read_lines(path):
    return split_lines(read_text(path))


@pytest.fixture
def saved(tmp_path):
    def saved(data):
        (path := tmp_path / "file").write_bytes(data)
        return path

    return saved


@pytest.mark.parametrize("name", SAME_TEXT | SAME_LINES)
def test_every_way_of_saving_reads_alike(saved, name):
    path = saved((SAME_TEXT | SAME_LINES)[name])
    assert [line.text for line in read_lines(path)] == LINES
    assert (read_text(path) == TEXT) == (name in SAME_TEXT)


def test_lines_have_an_editors_numbers(saved):
    assert [line.number for line in read_lines(saved(b"\r\na\r\n\r\nb\rc\n"))] == [2, 4, 5]


@pytest.mark.parametrize(
    "data",
    [
        "a\r\n\r\ncafé\r\nb".encode("cp1252"),
        codecs.BOM_UTF8 + b"a\nb\n\xe9",
        "a\nb\nc".encode("utf-16")[:-1],
        b"PK\x03\x04\n\n\x00\x00",
    ],
)
def test_what_is_not_text_is_reported_by_its_line(saved, data):
    with pytest.raises(RequestError, match="line 3: not UTF-8"):
        read_lines(saved(data))


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    for path in (tmp_path / "missing.txt", tmp_path):
        with pytest.raises(RequestError, match=f"Cannot read .*{path.name}: "):
            read_lines(path)
