"""One layer's attention kernels alone: decode over a full ring for one token a sequence, else prefill from empty."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from rwkv7.bench.cases import Case, Result
from rwkv7.bench.clock import median_seconds
from rwkv7.bench.roofline import shape_and_backend
from rwkv7.kernels.attention.attend import AttentionScratch, attend
from rwkv7.kernels.attention.common import AttentionInputs, Ring
from rwkv7.kernels.batch import Capacity, pack
from rwkv7.kernels.sequence_feed import Feed
from rwkv7.model.backends.triton.backend import TritonBackend
from rwkv7.options.engine import EngineOptions
from rwkv7.weights.errors import LoadError
from rwkv7.weights.shape import FULL_ATTENTION_TOKENS

_MOST_LAYERS, _UNCACHED_BYTES = 256, 2**28  # layers take turns, so that none finds its ring in the L2 cache
_SDPA_BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


class AttentionShape(NamedTuple):
    heads: int
    key_heads: int
    head_size: int
    window: int


def time_attention(options: EngineOptions, cases: Sequence[Case], peers: bool) -> list[Result]:
    """Time attention with the model's heads, as RWKV-X has it."""
    shape, backend = shape_and_backend(options)
    if not isinstance(backend, TritonBackend):
        raise LoadError("The attention kernels are timed on a GPU in float16: choose another mode here.")
    attention = AttentionShape(shape.heads, shape.heads, shape.head_size, FULL_ATTENTION_TOKENS)
    with backend.current():
        return [time_case(attention, backend, case, peers) for case in cases]


def time_case(shape: AttentionShape, backend: TritonBackend, case: Case, peers: bool) -> Result:
    heads, key_heads, size, window = shape
    device, window = backend.device, max(window, case.tokens)
    feeds = [Feed(slot, window if case.tokens == 1 else 0, [0] * case.tokens) for slot in range(case.sequences)]
    capacity = Capacity.needed_for(feeds)
    tables = np.empty(capacity.size, np.int32)
    pack(feeds, capacity, tables)
    batch = capacity.view(torch.from_numpy(tables).to(device))

    normal = partial(torch.randn, dtype=torch.float16, device=device)
    rings = [Ring(*normal(2, case.sequences, key_heads, window, size))]
    layers = min(_UNCACHED_BYTES // (2 * rings[0].keys.nbytes), _MOST_LAYERS)
    rings += [Ring(*normal(2, *rings[0].keys.shape)) for _ in range(layers)]
    inputs = AttentionInputs.split(normal(case.total, (heads + 2 * key_heads) * size), heads, rings[0])
    out, int8 = normal(case.total, heads * size), backend.format.input_dtype_for(case.total) == torch.int8
    scratch = AttentionScratch.allocate(backend.gpu, capacity, heads, key_heads, size, device, int8)

    def ours(ring: Ring) -> None:
        attend(backend.gpu, scratch, inputs, ring, batch, out, window)

    result = Result(case, _seconds_per_layer(backend, ours, rings))
    if peers:
        result.peers = {"sdpa": case.total / _sdpa_seconds(backend, case, inputs, rings)}
    return result


def _sdpa_seconds(backend: TritonBackend, case: Case, inputs: AttentionInputs, rings: list[Ring]) -> float:
    """Time PyTorch's fastest backend on the same tensors. Unlike ours, it does not have to store the new keys."""
    q, k, v = (tensor.unflatten(0, case).transpose(1, 2) for tensor in inputs)

    def sdpa(ring: Ring) -> None:
        keys, values = (ring.keys, ring.values) if case.tokens == 1 else (k, v)
        F.scaled_dot_product_attention(q, keys, values, is_causal=case.tokens > 1, enable_gqa=q.shape != k.shape)

    seconds = []
    for choice in _SDPA_BACKENDS:
        # One that cannot take these sizes on this GPU warns, and then raises.
        with sdpa_kernel(choice), warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):
            seconds.append(_seconds_per_layer(backend, sdpa, rings))
    return min(seconds)


def _seconds_per_layer(backend: TritonBackend, run: Callable[[Ring], None], rings: list[Ring]) -> float:
    def run_layers(layers: int) -> None:
        for ring in rings[:layers]:
            run(ring)

    replay = backend.capture(run_layers, [len(rings)])
    return median_seconds(lambda: replay(len(rings)), backend.device) / len(rings)
