"""Timing llama.cpp on the same GGUF file, with its own benchmark programs."""

import json
import logging
import shutil
import subprocess
from pathlib import Path
from statistics import median

import torch

from rwkv7.bench.cases import Case
from rwkv7.weights.errors import brief

log = logging.getLogger(__name__)

_STEPS = 16  # decoded in each of its runs
_RUNS = 3


def llama_cpp_rates(file: Path, device: torch.device, threads: int, case: Case) -> dict[str, float]:
    """Time a case with `llama-bench` for one sequence, or `llama-batched-bench` for several. Empty if that fails."""
    program = "llama-bench" if case.sequences == 1 else "llama-batched-bench"
    if not shutil.which(program):
        log.warning("%s is not on the path, so llama.cpp is not timed at %s.", program, case)
        return {}
    offload = ["-ngl", "999"] if device.type == "cuda" else ["-ngl", "0", "-dev", "none"]
    command = [program, "-m", str(file), "-t", str(threads), *offload]
    try:
        rates = _one_sequence(command, case.tokens) if case.sequences == 1 else _batch(command, case)
        return {"llama.cpp": median(rates)}
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip().rpartition("\n")[2] or f"status {error.returncode}"
    except (OSError, ValueError, LookupError) as error:
        cause = brief(error)
    log.warning("%s failed at %s (%s).", program, case, cause)
    return {}


def _one_sequence(command: list[str], tokens: int) -> list[float]:
    prompt, steps = (0, _STEPS) if tokens == 1 else (tokens, 0)
    (result,) = json.loads(_output([*command, "-p", str(prompt), "-n", str(steps), "-r", str(_RUNS), "-o", "json"]))
    return list(result["samples_ts"])


def _batch(command: list[str], case: Case) -> list[float]:
    steps, figure = (_STEPS, "speed_tg") if case.tokens == 1 else (1, "speed_pp")
    context = case.sequences * (case.tokens + steps)
    sizes = ["-npp", str(case.tokens), "-ntg", str(steps), "-npl", ",".join([str(case.sequences)] * _RUNS)]
    lines = _output([*command, *sizes, "-c", str(context), "--output-format", "jsonl"]).splitlines()
    return [json.loads(line)[figure] for line in lines if line.startswith("{")]


def _output(command: list[str]) -> str:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stdout
