import io
import logging
import os
import sys

import pytest

from rwkv7.cli import main


@pytest.fixture
def run(monkeypatch, capsys):
    """`rwkv7 ARGUMENTS` in this process, because a new one spends seconds importing torch: status, output, errors."""
    for name in [name for name in os.environ if name.startswith("RWKV7_")]:
        monkeypatch.delenv(name)
    logger = logging.getLogger("rwkv7")
    level = logger.level

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(sys, "argv", ["rwkv7", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    yield run
    logger.setLevel(level)
