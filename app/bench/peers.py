"""Other RWKV-7 implementations, timed on the same sizes. Each gives its name and its tokens a second."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from rwkv7.bench.cases import Case
from rwkv7.bench.clock import median_seconds
from rwkv7.bench.llama_cpp import llama_cpp_rates
from rwkv7.bench.official import official_model
from rwkv7.kernels.wkv.common import FASTEST_LOG_DECAY
from rwkv7.options.engine import EngineOptions
from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.gguf import GgufCheckpoint
from rwkv7.weights.schema import tensor_shapes
from rwkv7.weights.shape import ModelShape
from rwkv7.weights.source import open_model

log = logging.getLogger(__name__)


def forward_rates(
    options: EngineOptions, device: torch.device, threads: int, cases: Sequence[Case]
) -> list[dict[str, float]]:
    """Time each peer that can run the model's weights as they are."""
    checkpoint = open_model(options.model, options.tokenizer, "cpu").checkpoint
    rates: list[dict[str, float]] = [{} for _ in cases]
    if checkpoint.shape.attention_layers:
        log.warning("No peer is timed, as neither the rwkv package nor llama.cpp runs RWKV-X.")
        return rates
    if isinstance(checkpoint, GgufCheckpoint):
        rates = [llama_cpp_rates(checkpoint.path, device, threads, case) for case in cases]
    elif shutil.which("llama-bench"):
        log.warning("llama.cpp is timed only if --model is a GGUF file.")
    if checkpoint.layouts:  # the rwkv package would widen a quantised file several times over
        return rates
    return [found | official for found, official in zip(rates, _official_rates(checkpoint, device, cases), strict=True)]


def _official_rates(checkpoint: Checkpoint, device: torch.device, cases: Sequence[Case]) -> Iterator[dict[str, float]]:
    """Time the `rwkv` package on each case. It runs only one sequence, so the others get no rate."""
    if device.type == "cuda" and os.environ.get("RWKV_CUDA_ON") != "1":
        log.warning("The rwkv package reads prompts far faster with its CUDA kernel: with nvcc, set RWKV_CUDA_ON=1")
    shape = checkpoint.shape
    weights = {name: checkpoint.tensor(name).clone() for name in tensor_shapes(shape)}
    weights["blocks.0.att.r_k"] = weights["blocks.0.att.r_k"].view(shape.heads, -1)  # where it reads the head size
    with tempfile.TemporaryDirectory() as folder:
        torch.save(weights, Path(folder) / "model.pth")
        del weights
        model = official_model(Path(folder) / "model.pth", "cpu fp32" if device.type == "cpu" else "cuda fp16")
    _, state = model.forward([0], None)
    for case in cases:
        run = partial(model.forward, torch.randint(shape.vocab, (case.tokens,)).tolist(), state)
        yield {"rwkv": case.total / median_seconds(run, device)} if case.sequences == 1 else {}


def fla_rates(shape: ModelShape, device: torch.device, case: Case) -> dict[str, float]:
    """Time flash-linear-attention's chunked kernel at its fastest setting. Unlike ours, it has no gates or norms."""
    try:
        chunk_rwkv7: Any = import_module("fla.ops.rwkv7").chunk_rwkv7
    except ImportError:
        log.warning("flash-linear-attention is not installed: pip install fla-core")
        return {}
    r, k, v, decay, rate, key = torch.randn(6, *case, shape.heads, shape.head_size, dtype=torch.float16, device=device)
    removal, log_decay = F.normalize(key, dim=-1), FASTEST_LOG_DECAY * (2 * decay - 3).sigmoid()
    run = partial(
        chunk_rwkv7, r=r / 2, w=log_decay, k=k / 2, v=v / 2, a=-removal, b=removal * rate.sigmoid(),
        output_final_state=True, chunk_size=64, safe_gate=True, lower_bound=-0.6066,
    )  # fmt: skip
    run()  # it tunes itself, for minutes the first time
    return {"fla": case.total / median_seconds(run, device)}
