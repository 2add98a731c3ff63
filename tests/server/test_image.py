"""The Dockerfile's variables, command and health check, with this installation in place of the image's."""

import os
import re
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


SCRIPT = runpy.run_path(str(ROOT / "scripts/rehearse_image.py"))


def configured(target, data):
    stages = SCRIPT["read_stages"]((ROOT / "Dockerfile").read_text().replace("/data", str(data)))
    stage = SCRIPT["Stage"](Path("/"), str(data), {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"})
    for word, rest in stages["base"] + stages[target]:
        if word not in ("FROM", "RUN", "COPY", "WORKDIR"):
            SCRIPT["configure"](stage, word, rest)
    return stage


@pytest.mark.slow
def test_it_serves_and_stops_as_an_unknown_user_with_a_read_only_root(tmp_path):
    if not can_sandbox():
        pytest.skip("needs bubblewrap, and the right to make namespaces")
    SCRIPT["start"](configured("cpu", tmp_path), [*STRANGER, "--bind", tmp_path, tmp_path], [])
    assert list(tmp_path.glob("sessions/states/*/*/*.safetensors"))


@pytest.mark.slow
def test_the_gpu_image_does_not_start_without_a_gpu(tmp_path):
    stage = configured("gpu", tmp_path)
    assert "/usr/local/nvidia/lib64" in stage.variables["LD_LIBRARY_PATH"].split(":")
    variables = stage.variables | {"CUDA_VISIBLE_DEVICES": "", "RWKV7_HOST": "127.0.0.1", "RWKV7_PORT": "0"}
    command = [*stage.commands["ENTRYPOINT"], *stage.commands["CMD"], "--model", "demo"]
    done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, timeout=90, check=False)
    assert done.returncode != 0
    assert "There is no device cuda" in done.stderr


@pytest.mark.parametrize("file", ["compose.yaml", "kubernetes/replicas.yaml"])
def test_replicas_insist_on_their_gpu_whatever_the_image(file):
    assert re.search(r"RWKV7_DEVICE(:|, value:) cuda\b", (ROOT / "deploy" / file).read_text())
