"""The thread pool and the cache of compiled kernels."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rwkv7.kernels.cpu.norm import layer_norm
from rwkv7.kernels.cpu.program import Program
from rwkv7.kernels.cpu.target import IS_ARM

SCRIPT = """
import logging
import numpy as np
from rwkv7.kernels.cpu.norm import layer_norm
from rwkv7.kernels.cpu.program import Program

logging.basicConfig(level=logging.INFO)
x, out = np.float32([[1, 3] * 16]), np.zeros((1, 32), np.float32)
program = Program([[layer_norm(x, np.int32([0]), np.ones((2, 32), np.float32), out)]])
program.run(1, 2)
assert np.allclose(out, [0, 2] * 16, atol=1e-4)
"""


def chain():
    """Stages whose tasks each read what other tasks of the stage before wrote."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((41, 50, 64), np.float32)
    norm = rng.standard_normal((2, 64), np.float32)
    stages = [[layer_norm(values[i], np.int32(rng.permutation(50)), norm, values[i + 1])] for i in range(40)]
    return Program(stages), values


def test_callers_share_the_pool_and_stages_keep_their_order():
    program, expected = chain()
    program.run(50)

    def check(threads):
        program, values = chain()
        for _ in range(30):
            values[1:] = np.nan
            program.run(50, threads)
            assert np.array_equal(values, expected)

    with ThreadPoolExecutor(3) as callers:
        list(callers.map(check, [2, 3, 8]))


def test_ctrl_c_ends_a_run_only_when_its_tasks_are_done(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    program, values = chain()
    program.run(50, 2)
    expected, values[1:] = values.copy(), np.nan
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Event, "set", interrupt)
        program.run(50, 2)
    assert np.array_equal(values, expected)


def start(script=SCRIPT, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment = inherited | {name: str(value) for name, value in variables.items()}
    return subprocess.Popen([sys.executable, "-P", "-c", script], env=environment, stderr=subprocess.PIPE, text=True)


def finish(process):
    log = process.communicate()[1]
    assert process.returncode == 0, log
    return log


@pytest.mark.slow
def test_the_cache_survives_two_first_starts_at_once_and_damage(tmp_path):
    logs = list(map(finish, [start(NUMBA_CACHE_DIR=tmp_path), start(NUMBA_CACHE_DIR=tmp_path)]))
    assert "Compiling kernel 1 for this CPU: layer_norm" in "".join(logs)
    assert finish(start(NUMBA_CACHE_DIR=tmp_path)) == ""
    for path in tmp_path.glob("*/layer_norm*"):
        path.write_bytes(path.read_bytes()[:-100])
    assert finish(start(NUMBA_CACHE_DIR=tmp_path)).count("Compiling") == 1


@pytest.mark.slow
def test_without_a_writable_home_the_cache_is_a_private_temporary_folder(tmp_path):
    variables = {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull, "TMPDIR": tmp_path}
    assert "Compiling" in finish(start(**variables))
    assert finish(start(**variables)) == ""
    (folder,) = tmp_path.iterdir()
    folder.chmod(0o777)
    assert "every start compiles" in finish(start(**variables))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["mode", "owner"])
def test_code_is_not_loaded_from_a_folder_that_strangers_can_write(tmp_path, fault):
    if fault == "owner" and os.getuid():
        pytest.skip("only root can give a folder away")
    variables = {"NUMBA_CACHE_DIR": tmp_path, "TMPDIR": tmp_path}
    finish(start(**variables))
    if fault == "mode":
        (tmp_path / "cpu-kernels").chmod(0o777)
    else:
        os.chown(tmp_path / "cpu-kernels", 12345, -1)
    assert "Compiling" in finish(start(**variables))
    assert finish(start(**variables)) == ""


@pytest.mark.slow
def test_code_is_compiled_for_the_process_and_not_for_the_hardware_that_emulates_it(tmp_path):
    hardware = "AMD64" if IS_ARM else "ARM64"
    finish(start(f"import numba, platform; platform.machine = lambda: {hardware!r}{SCRIPT}", NUMBA_CACHE_DIR=tmp_path))
