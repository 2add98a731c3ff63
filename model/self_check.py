"""Comparing the Triton kernels with their reference implementations at start-up, on the GPU that will run them.

Two layers of random weights in the model's own sizes go through both. So the kernels that are compared are the ones
that serve, nothing is compiled twice, and the verdict does not depend on a checkpoint's sensitivity to rounding.
"""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from random import Random

import torch

from rwkv7.kernels.feed import Feed
from rwkv7.model.loader import load_network
from rwkv7.model.memory import release_memory
from rwkv7.model.placement import Placement
from rwkv7.model.runner import Runner
from rwkv7.model.state import StatePool
from rwkv7.weights.errors import brief
from rwkv7.weights.shape import ModelShape
from rwkv7.weights.synthetic import random_checkpoint

log = logging.getLogger(__name__)

# Each sequence's new tokens, in batches that between them launch every kernel of a forward pass.
BATCHES = ([1, 1, 70, 120], [1], [1] * 4, [1] * 16, [1] * 64, [1, 1023])
_LIMIT, _EIGHT_BIT_INPUT_LIMIT = 0.02, 0.06  # of a result's norm: several times what rounding does


def checked(placement: Placement, shape: ModelShape) -> Placement:
    """Return `placement` if its kernels agree with their references. Otherwise warn, and return one without them."""
    if not placement.card:
        return placement
    reference, started = replace(placement, card=None), time.monotonic()
    quantizes_inputs = placement.quantization and placement.quantization.narrows_inputs
    try:
        with placement.current(), torch.inference_mode():
            error = _largest_error(placement, reference, replace(shape, layers=min(shape.layers, 2)))
        if error < (_EIGHT_BIT_INPUT_LIMIT if quantizes_inputs else _LIMIT):
            log.info("The kernels are within %.2g of their references (%.1f s)", error, time.monotonic() - started)
            return placement
        fault = f"differ from their references by {error:.2g}"
    except torch.OutOfMemoryError:
        log.warning("There is too little free memory on %s to check the Triton kernels.", placement.device)
        return placement
    except Exception as failure:  # noqa: BLE001  (compilers, the assembler and the driver each raise their own)
        fault = f"fail ({brief(failure)})"
    finally:
        release_memory(placement.device)
    log.warning("The slow PyTorch kernels will run, because the Triton kernels %s on this GPU.", fault)
    return reference


def _largest_error(placement: Placement, reference: Placement, shape: ModelShape) -> float:
    """NaN if any result has one."""
    found, expected = list(_results(placement, shape)), list(_results(reference, shape))
    errors = [(ours - theirs).norm(dim=1) / theirs.norm(dim=1) for ours, theirs in zip(found, expected, strict=True)]
    return float(torch.cat(errors).max())


def _results(placement: Placement, shape: ModelShape) -> Iterator[torch.Tensor]:
    """Each batch's logits, and then a copy of the first sequence's state. Each row is judged by itself."""
    sequences, random = max(map(len, BATCHES)), Random(0)
    network = load_network(random_checkpoint(shape, str(placement.device)), placement)
    pool = StatePool(shape, placement, sequences + 1)
    pool.clear(range(pool.slots))
    runner = Runner(network, pool, sequences, rows=max(map(sum, BATCHES)), capture=False)
    for lengths in BATCHES:
        runner.forward([Feed(slot, 0, random.choices(range(shape.vocab), k=n)) for slot, n in enumerate(lengths)])
        yield runner.logits[: len(lengths)].clone()
    pool.copy({sequences: 0})
    for part in pool.parts(sequences):
        yield part.float().flatten(1)
