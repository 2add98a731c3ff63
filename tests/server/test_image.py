"""The Dockerfile's variables, command and health check, with this installation in place of the image's."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STRANGER = ["--unshare-user", "--uid", "54321", "--gid", "54321", "--ro-bind", "/", "/"]


def can_sandbox():
    command = ["bwrap", *STRANGER, "--unshare-net", "--unshare-pid", "--proc", "/proc", "true"]
    return shutil.which("bwrap") and subprocess.run(command, capture_output=True, check=False).returncode == 0


def test_it_serves_and_stops_as_an_unknown_user_with_a_read_only_root(tmp_path):
    if not can_sandbox():
        pytest.skip("needs bubblewrap, and the right to make namespaces")
    script = runpy.run_path(str(ROOT / "scripts/rehearse_image.py"))
    stages = script["read_stages"]((ROOT / "Dockerfile").read_text().replace("/data", str(tmp_path)))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    stage = script["Stage"](Path("/"), str(tmp_path), {"PATH": path})
    for word, rest in stages["base"] + stages["cpu"]:
        if word not in ("FROM", "RUN", "COPY", "WORKDIR"):
            script["configure"](stage, word, rest)
    script["start"](stage, [*STRANGER, "--bind", tmp_path, tmp_path], [])
    assert list(tmp_path.glob("sessions/states/*/*/*.safetensors"))
