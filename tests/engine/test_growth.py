"""The engine's memory under prompts of ever new lengths, in a program's own process."""

import subprocess
import sys

import pytest
from server import environment

PROGRAM = """
import psutil, rwkv7
llm = rwkv7.LLM("demo", device="cpu")
for length in range(64, 2, -1):
    llm.generate(f"{length}" + " a" * length, rwkv7.SamplingParams(max_tokens=1))
    print(psutil.Process().memory_info().rss >> 20)
"""


@pytest.mark.slow
def test_it_levels_off_soon():
    """Unbounded, oneDNN's caches take some 3 MiB for each length."""
    inherited = {name: value for name, value in environment().items() if not name.endswith("_CACHE_CAPACITY")}
    output = subprocess.check_output([sys.executable, "-P", "-c", PROGRAM], env=inherited, timeout=120)
    sizes = list(map(int, output.split()))
    assert sizes[-1] - sizes[-40] < 40
