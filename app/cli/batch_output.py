"""The file of results, which is also the only record of how far a run has come.

Every line repeats its input and the options that it was made with. So a later run can tell its own results from any
other file, and a line that a crash cut short from one that somebody else wrote.
"""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from rwkv7.cli.batch_input import Task
from rwkv7.engine.errors import RequestError

_FORMAT = 1
_REMEDY = "Choose another --output, or delete that file to start again."
# JSON allows these unescaped, but many programs that read lines would split at them.
_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Results:
    """Appends one line for each task, in their order. `count` of them are written."""

    def __init__(self, file: BinaryIO, name: str, tasks: Sequence[Task], options: Mapping[str, object]) -> None:
        self.count = 0
        self._file = file
        self._name = name
        self._tasks = tasks
        self._options = options
        self._model: str | None = None
        self._fingerprint: str | None = None
        self._cut_at: int | None = None  # where a half-written line starts

    @property
    def on_terminal(self) -> bool:
        return self._file.isatty()

    def resume(self) -> None:
        """Count the results that the file holds, and refuse it unless they are this run's. Changes nothing."""
        self._file.seek(0)
        for number, line in enumerate(self._file, start=1):
            if line.isspace():
                continue
            if line.endswith(b"\n"):
                self._check(line, number)
                self.count += 1
            elif self.count < len(self._tasks) and (head := self._head()).startswith(line[: len(head)]):
                self._cut_at = self._file.tell() - len(line)
            else:
                self._check(line, number)  # for its account of what differs
                raise RequestError(f"{self._name} does not end with a newline. Add one to go on.")

    def begin(self, model: str, fingerprint: str) -> None:
        if self._model not in (None, model):
            raise RequestError(f"{self._name} was made by the model {self._model!r}, not {model!r}. {_REMEDY}")
        if self._fingerprint not in (None, fingerprint):
            raise RequestError(f"{self._name} was made by other weights, or in another precision. {_REMEDY}")
        self._model, self._fingerprint = model, fingerprint
        if self._cut_at is not None:
            self._file.truncate(self._cut_at)

    def write(self, result: Mapping[str, object]) -> None:
        fields = {"model": self._model, "fingerprint": self._fingerprint, **result}
        try:
            self._file.write(self._head() + _encode(fields)[1:] + b"\n")
            self._file.flush()
        except BrokenPipeError:
            raise  # as in `| head`: the command ends quietly
        except OSError as error:
            raise RequestError(f"Cannot write {self._name}: {error.strerror}.") from None
        self.count += 1

    def _head(self) -> bytes:
        """The part of the next line that is known before its reply."""
        fields = {"format": _FORMAT, "index": self.count, "input": self._tasks[self.count].fields}
        return _encode(fields | {"options": self._options}, sort_keys=True)[:-1] + b", "

    def _check(self, line: bytes, number: int) -> None:
        if problem := self._problem(record := _decode(line), number):
            raise RequestError(f"{self._name} {problem}. {_REMEDY}")
        self._model, self._fingerprint = record["model"], record.get("fingerprint")

    def _problem(self, record: dict[str, Any], number: int) -> str | None:
        if isinstance(version := record.get("format"), int) and version > _FORMAT:
            return "was written by a newer release of rwkv7"
        if not record.keys() >= {"format", "index", "input", "options", "model", "text"}:
            return f"already exists, and its line {number} is not a result of this command"
        if self.count == len(self._tasks):
            return "was made from other input: it has more results than there are prompts"
        if record["index"] != self.count:
            return f"has lost or gained lines: line {number} holds result {record['index']}, not {self.count}"
        if record["input"] != (task := self._tasks[self.count]).fields:
            return f"was made from other input: its line {number} does not answer {task.place}"
        if record["options"] != self._options:
            return f"was made with the options {json.dumps(record['options'])}, not {json.dumps(self._options)}"
        return None


@contextmanager
def open_results(path: Path | None, tasks: Sequence[Task], options: Mapping[str, object]) -> Iterator[Results]:
    """Go on from what `path` holds. Without one, or with a pipe or a device, every result is written."""
    if path is None:
        yield Results(sys.stdout.buffer, "standard output", tasks, options)
        return
    try:
        resumable = path.is_file() or not path.exists()
        file = path.open("a+b" if resumable else "ab")
    except OSError as error:
        raise RequestError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        results = Results(file, str(path), tasks, options)
        if resumable:
            _lock(file, path)
            results.resume()
        yield results
    finally:
        with suppress(OSError):  # a full disk has been reported by the write that met it
            file.close()


def _lock(file: BinaryIO, path: Path) -> None:
    """Two runs would write each result twice. The lock ends with the process, however that ends."""
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise RequestError(f"Another run is writing {path}. Wait for it, or choose another --output.") from None
    except OSError:
        pass  # some network file systems have no locks


def _encode(fields: Mapping[str, object], *, sort_keys: bool = False) -> bytes:
    # For half of a surrogate pair, Python's escape is also JSON's.
    text = json.dumps(fields, ensure_ascii=False, sort_keys=sort_keys)
    return text.translate(_SEPARATORS).encode(errors="backslashreplace")


def _decode(line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}
