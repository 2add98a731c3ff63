"""Sampled generation through the Python API, from submitting the prompts to holding the texts."""

import random
import time
from collections.abc import Sequence
from statistics import median
from typing import Any

from rwkv7.api.llm import LLM
from rwkv7.bench.cases import Case, Result, check_context
from rwkv7.chat.template import CHAT_SAMPLING
from rwkv7.options.engine import EngineOptions
from rwkv7.sampling_params import SamplingParams

ROUNDS = 3
_SETTINGS = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "penalty_decay")


def sampled(tokens: int) -> dict[str, Any]:
    """Chat's settings, which use every part of the sampler, for exactly this many tokens."""
    return {name: getattr(CHAT_SAMPLING, name) for name in _SETTINGS} | {"max_tokens": tokens, "ignore_eos": True}


def random_prompt(length: int) -> list[int]:
    """Return a prompt of ids that every vocabulary has. It starts with token 0, so that none is added."""
    return [0, *random.choices(range(1, 256), k=length - 1)]


def time_generation(options: EngineOptions, cases: Sequence[Case], prompt_tokens: int) -> list[Result]:
    from rwkv7.bench import roofline  # imports torch, which timing a server does without

    names = ("tokenizer", "device", "dtype", "state_dtype", "quantize", "attention_window", "speculate")
    chosen = {name: getattr(options, name) for name in names}
    shape, backend = roofline.shape_and_backend(options)
    check_context(cases, shape.context_length, prompt_tokens)
    with LLM(options.model, max_batch=max(case.sequences for case in cases), **chosen) as llm:
        results = [Result(case, median(_time(llm, case, prompt_tokens) for _ in range(ROUNDS))) for case in cases]
    roofline.add_generation_shares(results, prompt_tokens, shape, backend)
    return results


def _time(llm: LLM, case: Case, prompt_tokens: int) -> float:
    prompts = [random_prompt(prompt_tokens) for _ in range(case.sequences)]
    start = time.perf_counter()
    llm.generate(prompts, SamplingParams(**sampled(case.tokens)))
    return time.perf_counter() - start
