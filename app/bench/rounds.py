"""What a round of speculation costs, in plain steps. Both are timed through the engine, with sampling."""

import time
from collections.abc import Sequence
from dataclasses import replace
from queue import SimpleQueue
from statistics import median
from typing import NamedTuple

from rwkv7.bench.cases import Case, Result, check_context
from rwkv7.bench.generate import ROUNDS, random_prompt, sampled
from rwkv7.engine.client import Engine
from rwkv7.engine.messages import EngineRequest, Update
from rwkv7.errors import RequestError
from rwkv7.options.engine import EngineOptions
from rwkv7.sampling_params import Sampling


class _Decoding(NamedTuple):
    """What followed the first tokens of a case. The counts are each sequence's mean."""

    seconds: float
    steps: float
    guesses: float


def time_rounds(options: EngineOptions, cases: Sequence[Case], prompt_tokens: int, guesses: int) -> list[Result]:
    """Time each case without speculation, and with `guesses` in every step, whether or not they are right."""
    if options.speculate == "off" or min(case.tokens for case in cases) <= guesses + 1:
        raise RequestError(f"Rounds need --speculate lookup or a drafter, and cases of over {guesses + 1} tokens.")
    options = replace(options, max_batch=max(case.sequences for case in cases))
    guessing = replace(options, speculate=options.speculate or "lookup", fixed_guesses=guesses)
    rounds = _time_cases(guessing, cases, prompt_tokens)
    plain = _time_cases(replace(options, speculate="off"), cases, prompt_tokens)
    return list(map(_result, cases, rounds, plain))


def _result(case: Case, rounds: _Decoding, plain: _Decoding) -> Result:
    if not rounds.guesses:
        raise RequestError(f"{case} has too many sequences for a round.", "cases")
    step_ms, round_ms = (1000 * each.seconds / each.steps for each in (plain, rounds))
    return Result(
        case,
        rounds.seconds,
        step_ms=step_ms,
        round_ms=round_ms,
        steps_per_round=round_ms / step_ms,
        guesses_per_round=rounds.guesses / rounds.steps,
    )


def _time_cases(options: EngineOptions, cases: Sequence[Case], prompt_tokens: int) -> list[_Decoding]:
    with Engine(options) as engine:
        check_context(cases, engine.shape.context_length, prompt_tokens)
        runs = [[_decode(engine, case, prompt_tokens) for _ in range(ROUNDS)] for case in cases]
    return [_Decoding(*map(median, zip(*each, strict=True))) for each in runs]


def _decode(engine: Engine, case: Case, prompt_tokens: int) -> _Decoding:
    sampling = Sampling(**sampled(case.tokens))
    requests = [
        EngineRequest(random_prompt(prompt_tokens), sampling, merge_updates=True) for _ in range(case.sequences)
    ]
    updates: list[tuple[float, Update]] = []
    endings: SimpleQueue[Exception | None] = SimpleQueue()

    def deliver(update: Update) -> None:
        updates.append((time.perf_counter(), update))
        if update.finish_reason or update.error:
            endings.put(update.error)

    for _ in engine.submit_all(requests, deliver):
        if error := endings.get():
            raise error
    counts = [update.guesses for _, update in updates if update.guesses]
    steps = case.tokens - 1 - sum(accepted for accepted, _ in counts) / case.sequences
    return _Decoding(updates[-1][0] - updates[0][0], steps, sum(map(sum, counts)) / case.sequences)
