"""Forward passes with the logits of each sequence's last token, and no sampling."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle

import numpy as np
import torch

from rwkv7.bench.cases import Case, Result, check_context
from rwkv7.bench.clock import median_seconds
from rwkv7.bench.peers import forward_rates
from rwkv7.bench.roofline import add_shares
from rwkv7.engine.executor import Executor
from rwkv7.kernels.sequence_feed import Feed
from rwkv7.model.memory import release_memory
from rwkv7.model.runner import Runner
from rwkv7.options.engine import EngineOptions

_DRAWS = 8  # of random tokens: equal ones would share their zero activations, and flatter the sparse path


def time_forward(options: EngineOptions, cases: Sequence[Case], peers: bool) -> list[Result]:
    executor = Executor(replace(options, max_batch=max(case.sequences for case in cases)))
    shape, backend = executor.info.shape, executor.backend
    check_context(cases, shape.context_length)
    with executor.active():
        results = [Result(case, _time(executor.runner, case)) for case in cases]
    del executor
    release_memory(backend.device)  # the limit and the peer need it
    add_shares(results, backend, lambda ceilings, result: ceilings.forward_seconds(result.case, shape, backend))
    if peers:
        threads = getattr(backend, "threads", torch.get_num_threads())
        for result, rates in zip(results, forward_rates(options, backend.device, threads, cases), strict=True):
            result.peers = rates
    return results


def _time(runner: Runner, case: Case) -> float:
    runner.pool.clear(range(case.sequences))
    draws = [list(_passes(runner, case, seed)) for seed in range(_DRAWS)]
    return median_seconds(partial(_run_next, runner, cycle(draws)), runner.network.backend.device)


def _run_next(runner: Runner, draws: Iterator[list[list[Feed]]]) -> None:
    for feeds in next(draws):
        runner.forward(feeds)


def _passes(runner: Runner, case: Case, seed: int) -> Iterator[list[Feed]]:
    """Yield the feeds of each forward pass. A case too large for one is sliced as the scheduler would slice it."""
    tokens = np.random.default_rng(seed).integers(runner.network.shape.vocab, size=case).tolist()
    # As in service, decodes are at different positions and advance, so every pass has its share of deferred writes.
    positions = [slot + seed if case.tokens == 1 else 0 for slot in range(case.sequences)]
    capacity = runner.capacity
    group = case.sequences if case.tokens == 1 else min(max(capacity.rows // case.tokens, 1), capacity.prefills)
    for first in range(0, case.sequences, group):
        for start in range(0, case.tokens, capacity.rows):
            end = start + capacity.rows
            slots = range(first, min(first + group, case.sequences))
            predict = end >= case.tokens
            yield [Feed(slot, positions[slot] + start, tokens[slot][start:end], predict) for slot in slots]
