"""`rwkv7 doctor`."""

import getpass
import logging
import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from logging.handlers import BufferingHandler
from typing import Annotated

from typer import Exit

import rwkv7
from rwkv7.cli.terminal import printable
from rwkv7.options.engine import EngineOptions
from rwkv7.weights.errors import LoadError, brief

_PACKAGES = ("torch", "triton", "numba", "numpy", "llguidance", "huggingface_hub", "fastapi", "uvicorn")
_VARIABLES = ("RWKV7_", "CUDA_", "TRITON_", "NUMBA_", "OMP_", "HF_")


def doctor(engine: Annotated[EngineOptions, "device", "dtype", "state_dtype", "quantize"]) -> None:
    """Check this machine, and print a report to paste into a bug report. The status is 1 if there is a problem."""
    logger, warnings = logging.getLogger("rwkv7"), BufferingHandler(capacity=1000)
    warnings.setLevel(logging.WARNING)
    logger.handlers = [warnings]  # what would be a warning at start-up is a problem here
    try:
        for label, fact in _facts(engine):
            _print(f"{label:<17}{fact}")
    except LoadError as error:
        logger.warning("%s", error)
    except Exception as error:  # noqa: BLE001  (a broken installation raises anything, and this is where to report it)
        logger.warning("The check stopped (%s): install rwkv7 again, in a new virtual environment.", brief(error))
    problems = dict.fromkeys(record.getMessage() for record in warnings.buffer)
    print("\nProblems:" if problems else "\nNo problems found.")
    for problem in problems:
        _print(f"- {problem}")
    if problems:
        raise Exit(1)


def _facts(engine: EngineOptions) -> Iterator[tuple[str, str]]:
    from importlib import metadata

    yield "rwkv7", rwkv7.__version__
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    for package in _PACKAGES:
        try:
            yield package, metadata.version(package)
        except metadata.PackageNotFoundError:
            yield package, "not installed"
    # Only their names: a value may be a key, a password or a token.
    yield "Variables set", " ".join(sorted(name for name in os.environ if name.startswith(_VARIABLES))) or "none"

    from rwkv7.model.diagnostics import describe_hardware, describe_kernels

    yield from describe_hardware()
    yield from describe_kernels(engine.device, engine.dtype, engine.state_dtype, engine.quantize)


def _print(line: str) -> None:
    """Print a line at once, in case a kernel crashes the process, and without the user's name in its paths."""
    home = os.path.expanduser("~").rstrip("/\\")
    if home:
        line = re.sub(rf"{re.escape(home)}\b", "~", line)
    with suppress(KeyError, OSError):  # a container's user may have no name
        line = re.sub(rf"(?<=[/\\_-]){re.escape(getpass.getuser())}\b", "USER", line, flags=re.IGNORECASE)
    print(printable(line), flush=True)
