"""Every kernel compiles for the GPUs that users own, and fits their shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from rig import needs_triton

import rwkv7.kernels

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
PREFETCHING = {"_expand", "_project_few", "_sparse_matvec", "_split_product", "_wkv_prefill"}


def compile_for(capability, script, *arguments):
    """Returns what the script prints."""
    # A process of its own, because nothing compiles once the interpreter is switched on.
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["TRITON_DEFAULT_FP_FUSION"] = "0"  # as from Triton 3.10 on
    command = [sys.executable, Path(__file__).with_name(script), str(capability), str(SHARED_MEMORY[capability])]
    done = subprocess.run([*command, *arguments], env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def launched_in_the_source():
    folder = Path(rwkv7.kernels.__file__).parent
    sources = [file.read_text() for file in folder.rglob("*.py")]
    return {name for source in sources for name in re.findall(r"^@kernel\(.*\ndef (\w+)", source, re.MULTILINE)}


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_all_kernels_compile_and_fit(capability):
    kernels = compile_for(capability, "compile_for.py", "1.5B")
    unused = set() if capability in (90, 100) else {"_project_tma"}  # too large for the others
    if capability < 89:
        unused.add("_quantize")  # to FP8
    assert {kernel["name"] for kernel in kernels} == launched_in_the_source() - unused
    assert [kernel["name"] for kernel in kernels if not kernel["fuses"]] == []
    assert [kernel for kernel in kernels if kernel["shared_memory"] > SHARED_MEMORY[capability]] == []
    queued = max(kernel["shared_memory"] for kernel in kernels if kernel["name"] == "_shift_matvec")
    assert queued > 2**14, "grouped rows wait in shared memory"
    prefetching = {kernel["name"] for kernel in kernels if kernel["prefetches"]}
    assert prefetching == (PREFETCHING if capability >= 90 else set())


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("capability", [86, 89, 120], ids=["RTX 30", "RTX 40", "RTX 50"])
def test_every_tiling_of_quantized_weights_fits(capability):
    needed = compile_for(capability, "compile_tilings.py")
    assert len(needed) > 50
    assert {tiling: size for tiling, size in needed.items() if size > SHARED_MEMORY[capability]} == {}
