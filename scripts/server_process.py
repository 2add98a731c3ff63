"""Running `rwkv7 serve` for the scripts that measure a server."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def start_server(
    model: str, options: Sequence[str], log: Path, variables: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a server on a free port, without waiting for it, and stop it when the block ends."""
    command = [sys.executable, "-P", "-m", "rwkv7", "serve", "--model", model, "--port", "0", *options]
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output, env=variables) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_for_url(process: subprocess.Popen[bytes], log: Path) -> str:
    """Return the server's URL, with its /v1, once it serves. If it fails, exit with its log."""
    while process.poll() is None:
        if found := re.search(r"^Serving .* at (\S+)\n", log.read_text(), re.MULTILINE):
            return found[1]
        time.sleep(0.1)
    sys.exit(log.read_text())
