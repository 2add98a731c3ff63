"""The file of results, which is also the only record of how far a run has come."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from rwkv7.cli.batch.formats import BatchResult, ModelIdentity, OpenAIFormat, OutputFormat, OwnFormat
from rwkv7.cli.batch.input import BatchInput
from rwkv7.errors import RequestError
from rwkv7.private_files import make_private, private_opener

_REMEDY = "Choose another --output, or delete that file to start again."
# JSON allows these unescaped, but many programs that read lines would split at them.
_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class BatchOutput:
    """Appends one line for each request, in their order. `count` of them are written."""

    def __init__(self, file: BinaryIO, name: str, batch: BatchInput, options: Mapping[str, object]) -> None:
        self.count = 0
        self._file = file
        self._name = name
        self._rows = [request.row for request in batch.requests]
        self._format: OutputFormat = OpenAIFormat(options) if batch.is_openai else OwnFormat(options)
        self._model = ModelIdentity()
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
            elif self._is_cut_short(line):
                self._cut_at = self._file.tell() - len(line)
            else:
                self._check(line, number)  # which may have a more exact complaint
                raise RequestError(f"{self._name} does not end with a newline. Add one to go on.")

    def begin(self, model: str, fingerprint: str) -> None:
        """Check that the results so far are this model's, and remove a half-written line."""
        if self._model.name not in (None, model):
            raise RequestError(f"{self._name} was made by the model {self._model.name!r}, not {model!r}. {_REMEDY}")
        if self._model.fingerprint not in (None, fingerprint):
            cause = "other weights or states, or with another precision or window"
            raise RequestError(f"{self._name} was made by {cause}. {_REMEDY}")
        self._model = ModelIdentity(model, fingerprint)
        if self._cut_at is not None:
            self._file.truncate(self._cut_at)

    def write(self, result: BatchResult) -> None:
        fields = self._format.tail(self.count, self._rows[self.count], self._model, result)
        try:
            self._file.write(self._head() + _encode(fields)[1:] + b"\n")
            self._file.flush()
        except BrokenPipeError:
            raise  # as in `| head`: the command ends quietly
        except OSError as error:
            raise RequestError(f"Cannot write {self._name}: {error.strerror}.") from None
        self.count += 1

    def _head(self) -> bytes:
        """Return the part of the next line that is known before its reply."""
        fields = self._format.head(self.count, self._rows[self.count])
        return _encode(fields, sort_keys=True)[:-1] + b", "

    def _is_cut_short(self, line: bytes) -> bool:
        """Return whether this is the start of the next result, left by a crash, and not somebody else's text."""
        if self.count == len(self._rows):
            return False
        head = self._head()
        return head.startswith(line[: len(head)])

    def _check(self, line: bytes, number: int) -> None:
        result = _decode(line)
        if problem := self._problem(result, number):
            raise RequestError(f"{self._name} {problem}. {_REMEDY}")
        self._model = self._format.model_of(result)

    def _problem(self, result: dict[str, Any], number: int) -> str | None:
        if not self._format.is_result(result):
            return f"already exists, and its line {number} is not a result of this command"
        if self.count == len(self._rows):
            return "was made from other input: it has more results than there are prompts"
        return self._format.mismatch(result, number, self.count, self._rows[self.count])


@contextmanager
def open_output(path: Path | None, batch: BatchInput, options: Mapping[str, object]) -> Iterator[BatchOutput]:
    """Go on from what `path` holds. Without one, or with a pipe or a device, every result is written."""
    if path is None:
        yield BatchOutput(sys.stdout.buffer, "standard output", batch, options)
        return
    try:
        resumable = path.is_file() or not path.exists()
        opener = None if path.exists() else private_opener
        file = open(path, "a+b" if resumable else "ab", opener=opener)  # noqa: SIM115
    except OSError as error:
        raise RequestError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        results = BatchOutput(file, str(path), batch, options)
        if resumable:
            _lock(file, path)
            results.resume()
            make_private(path)  # not before, because a file that is refused is left as it was
        yield results
    finally:
        with suppress(OSError):  # a full disk has been reported by the write that met it
            file.close()


def _lock(file: BinaryIO, path: Path) -> None:
    """Lock the file until this process ends, because two runs would write each result twice."""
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
        value = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
