"""Comparing a backend's kernels with their reference implementations at start-up, on the device that runs them.

Two layers of random weights in the model's own sizes go through both. So the kernels that are compared are the ones
that serve, nothing is compiled twice, and the verdict does not depend on a checkpoint's sensitivity to rounding.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random

import torch

from rwkv7.kernels.sample import SamplerState, Settings
from rwkv7.kernels.sequence_feed import Feed
from rwkv7.model.backends.base import Backend
from rwkv7.model.deferred_updates import FEWEST_DECODES
from rwkv7.model.loader import load_network
from rwkv7.model.memory import release_memory
from rwkv7.model.reader import round_up
from rwkv7.model.runner import Runner
from rwkv7.model.state import StatePool
from rwkv7.model.verifier import Verifier
from rwkv7.weights.errors import brief
from rwkv7.weights.shape import ModelShape
from rwkv7.weights.synthetic import random_checkpoint

log = logging.getLogger(__name__)

_DEFERRING = [1] * FEWEST_DECODES  # twice, as the second reads what the first has logged
# Each sequence's new tokens, in batches that between them launch every kernel of a forward pass.
BATCHES = ([1, 1, 70, 120], [1], [1] * 4, [1] * 16, [1] * 64, _DEFERRING, _DEFERRING, [1, 1023])
_ROUND, _KEPT = (3, 1), 2  # then likewise in a verifying pass, and the rows that the first sequence keeps
_WINDOW = 256  # at most, so that rings wrap around and take little memory. Their kernels are compiled for it.
_LIMIT, _EIGHT_BIT_INPUT_LIMIT = 0.02, 0.06  # of a result's norm: several times what rounding does


def checked(backend: Backend, shape: ModelShape, vocab: int) -> Backend:
    """Return `backend` if it agrees with its fallback. Otherwise warn, and return the fallback.

    `vocab` is the number of tokens that the sampler chooses among.
    """
    fallback = backend.fallback()
    if fallback is None:
        return backend
    log.info("Checking the %s kernels. A first start also has to compile them.", backend.name)
    started = time.monotonic()
    try:
        with backend.current(), torch.inference_mode():
            error = largest_error(backend, fallback, _shortened(shape), vocab)
        if error < error_limit(backend):
            log.info("The kernels are within %.2g of their references (%.1f s)", error, time.monotonic() - started)
            return backend
        fault = f"differ from their references by {error:.2g}"
    except torch.OutOfMemoryError:
        log.warning("There is too little free memory on %s to check the %s kernels.", backend.device, backend.name)
        return backend
    except Exception as failure:  # noqa: BLE001  (compilers, the assembler and the driver each raise their own)
        fault = f"fail ({brief(failure)})"
    finally:
        release_memory(backend.device)
    log.warning("The slow %s kernels will run, because the %s kernels %s here.", fallback.name, backend.name, fault)
    return fallback


def _shortened(shape: ModelShape) -> ModelShape:
    layers, attention_layers = min(shape.layers, 2), min(shape.attention_layers, 1)
    return replace(shape, layers=layers, attention_layers=attention_layers, sliding_window=min(shape.window, _WINDOW))


def error_limit(backend: Backend) -> float:
    return _EIGHT_BIT_INPUT_LIMIT if backend.format.input_dtype else _LIMIT


def largest_error(backend: Backend, reference: Backend, shape: ModelShape, vocab: int) -> float:
    """Return the largest relative error of any row, or NaN if a result has one."""
    if backend.on_gpu:
        torch.cuda.synchronize()  # creates the context that cuBLAS needs
        torch.cuda.current_blas_handle()  # its workspace stays, and must not hold on to a temporary's large block
    found = [*_results(backend, shape), _choices(backend, vocab)]
    expected = [*_results(reference, shape), _choices(reference, vocab)]
    errors = [(ours - theirs).norm(dim=1) / theirs.norm(dim=1) for ours, theirs in zip(found, expected, strict=True)]
    return float(torch.cat(errors).max())


def _results(backend: Backend, shape: ModelShape) -> Iterator[torch.Tensor]:
    """Yield each batch's logits, and then a copy of the first sequence's state."""
    sequences, random = max(map(len, BATCHES)), Random(0)
    network = load_network(random_checkpoint(shape, str(backend.device)), backend)
    pool = StatePool(shape, backend, sequences + 1)
    for tensor in pool.tensors.values():  # the rings too, as the sequences start past position 0
        tensor.zero_()
    runner = Runner(network, pool, sequences, rows=max(map(sum, (*BATCHES, _ROUND))), capture=False)
    positions = list(range(sequences))  # unequal, so that some defer their updates while others merge them

    def next_feeds(lengths: Sequence[int]) -> list[Feed]:
        feeds = []
        for slot, length in enumerate(lengths):
            feeds.append(Feed(slot, positions[slot], random.choices(range(shape.vocab), k=length)))
            positions[slot] += length
        return feeds

    for lengths in BATCHES:
        runner.forward(next_feeds(lengths))
        yield runner.logits[: len(lengths)].clone()
    verifier = Verifier(runner, capture=False)
    size = verifier.forward(next_feeds(_ROUND))
    yield verifier.logits[: sum(_ROUND)].clone()
    verifier.rows.kept[0] = _KEPT
    verifier.keep(size)
    pool.copy({sequences: 0})
    for tensor in pool.views(sequences).values():
        yield tensor.float().flatten(1)


def _choices(backend: Backend, vocab: int) -> torch.Tensor:
    """Return the tokens that the sampler chooses from fixed logits, greedily and at random, as one-hot rows."""
    plain = Settings(1, top_p=1, top_k=vocab, min_p=0, presence=0, frequency=0, decay=1, repetition=1, biased=0)
    settings = [plain, plain._replace(temperature=0), plain._replace(top_p=0.5), plain._replace(top_k=3)]
    rows = len(settings)
    logits = torch.randn(rows, round_up(vocab, 32), generator=torch.Generator().manual_seed(0)).to(backend.device)
    slots = torch.arange(rows, dtype=torch.int32, device=backend.device)
    state = SamplerState(
        settings=logits.new_tensor(settings),
        seeds=slots.new_ones(rows, 4),
        counts=torch.zeros_like(logits),
        biases=torch.zeros_like(logits),
        sampled=torch.zeros_like(slots),
    )
    tokens = torch.zeros_like(slots)
    backend.sample(3 * logits, vocab, slots, state, tokens)
    return (tokens[:, None] == torch.arange(vocab, device=backend.device)).float()
