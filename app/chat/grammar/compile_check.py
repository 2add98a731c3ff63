"""Compiles each new grammar in a child process first, before the engine gets it.

llguidance cannot be interrupted, and it recurses: a few kilobytes of grammar can keep it busy for minutes, or overflow
its stack. In a child, that costs at most a second and ends no other request.
"""

import atexit
import contextlib
import hashlib
import json
import re
import subprocess
import sys
from collections import OrderedDict, deque
from pathlib import Path

from rwkv7.engine.grammar import PARSER_LIMITS
from rwkv7.errors import EngineError

_IDLE_WORKERS = 2
_CACHED_RESULTS = 4096
# The cause, without the excerpt of the grammar or the backtrace that follows it.
_ERROR = re.compile(r"(?:.*?JSON schema: )?(.*?)(?:\n +\d+(?: \||: <).*)?", re.DOTALL)

_idle: deque["subprocess.Popen[bytes]"] = deque()
_errors: OrderedDict[bytes, str] = OrderedDict()  # by the grammar's digest, as grammars can be megabytes long


def compile_error(grammar: str) -> str:
    """Why the engine could not follow `grammar`, in one line, or "" if it can. Blocks unless the answer is cached."""
    line = json.dumps([grammar, PARSER_LIMITS]).encode() + b"\n"
    key = hashlib.sha256(line).digest()
    error = _errors.pop(key, None)
    if error is None:
        error = _ask_worker(line).replace("<non-verbose/>", "").replace("NoExtensionBias", "no text fits it")
        found = _ERROR.fullmatch(error)
        error = " ".join((found[1] if found else error).split())[:300]
    _errors[key] = error
    if len(_errors) > _CACHED_RESULTS:
        _errors.popitem(last=False)
    return error


def _ask_worker(line: bytes) -> str:
    worker = _take_worker()
    assert worker.stdin and worker.stdout
    with contextlib.suppress(BrokenPipeError):
        worker.stdin.write(line)
        worker.stdin.flush()
    answer = worker.stdout.readline()
    if answer and len(_idle) < _IDLE_WORKERS:
        _idle.append(worker)
    else:
        _stop(worker)
    return str(json.loads(answer)) if answer else "it is too large or too deeply nested to compile within a second"


def _take_worker() -> "subprocess.Popen[bytes]":
    with contextlib.suppress(IndexError):
        while True:
            worker = _idle.pop()
            if worker.poll() is None:
                return worker
            _stop(worker)
    return _start_worker()


def _start_worker() -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-P", str(Path(__file__).with_name("compile_check_worker.py"))]
    # In a session of its own, Ctrl-C does not reach it. It ends when its input does.
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    assert worker.stdout
    if not worker.stdout.readline():
        _stop(worker)
        raise EngineError("The process that checks grammars could not start.")
    return worker


def _stop(worker: "subprocess.Popen[bytes]") -> None:
    worker.kill()
    worker.communicate()


@atexit.register
def _stop_idle_workers() -> None:
    while _idle:
        _stop(_idle.pop())
