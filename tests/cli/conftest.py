import gc
import io
import logging
import os
import signal
import sys

import pytest

from rwkv7.cli import main
from rwkv7.service.service import Service


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Closing an engine runs a full collection, which would walk all that torch and the clients have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def run(monkeypatch, capsys):
    """`rwkv7 ARGUMENTS` in this process, because a new one spends seconds importing torch: status, output, errors."""
    for name in [name for name in os.environ if name.startswith("RWKV7_")]:
        monkeypatch.delenv(name)
    logger = logging.getLogger("rwkv7")
    level, on_sigterm = logger.level, signal.getsignal(signal.SIGTERM)

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(sys, "argv", ["rwkv7", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    yield run
    logger.setLevel(level)
    signal.signal(signal.SIGTERM, on_sigterm)


@pytest.fixture
def on_thread(monkeypatch):
    """The engine runs on a thread even for a command that would give it a process, which takes seconds to start."""
    load = Service.load
    monkeypatch.setattr(Service, "load", lambda *options, isolated=False: load(*options))
