"""`rwkv7 bench`."""

import json
from dataclasses import replace
from enum import StrEnum
from typing import Annotated, Any

from typer import BadParameter, Option

from rwkv7.bench.cases import parse_cases
from rwkv7.cli.flags import MODEL, JsonFlag
from rwkv7.kernels.sequence_feed import MOST_GUESSES
from rwkv7.options.engine import EngineOptions


class BenchMode(StrEnum):
    forward = "forward"
    generate = "generate"
    rounds = "rounds"
    wkv = "wkv"
    attention = "attention"


_CASES = {
    BenchMode.forward: "1x1,32x1,1x512",
    BenchMode.generate: "1x256,32x256",
    BenchMode.rounds: "1x256,4x256",
    BenchMode.wkv: "1x4096,1024x1",
    BenchMode.attention: "1x1,64x1,1x6144",
}
_COLUMNS = {
    "case": ("case", ""),
    "completed": ("completed", ","),
    "failed": ("failed", ","),
    "requests_per_second": ("req/s", ",.1f"),
    "tokens_per_second": ("tokens/s", ",.1f"),
    "milliseconds": ("ms", ",.3f"),
    "share_of_limit": ("of the limit", ".0%"),
    "state_terabytes_per_second": ("state TB/s", ".2f"),
    "first_token_ms": ("first token, ms", ",.1f"),
    "first_token_p99_ms": ("p99", ",.1f"),
    "pause_ms": ("pause, ms", ",.1f"),
    "pause_p99_ms": ("p99", ",.1f"),
    "longest_pause_ms": ("longest pause, ms", ",.1f"),
    "long_prompt_pause_ms": ("during the long prompt", ",.1f"),
    "step_ms": ("step, ms", ",.3f"),
    "round_ms": ("round, ms", ",.3f"),
    "steps_per_round": ("in steps", ".2f"),
    "guesses_per_round": ("guesses", ".1f"),
    "rwkv": ("rwkv, tokens/s", ",.1f"),
    "llama.cpp": ("llama.cpp, tokens/s", ",.1f"),
    "fla": ("fla, tokens/s", ",.1f"),
    "sdpa": ("sdpa, tokens/s", ",.1f"),
}


def bench(
    engine: Annotated[EngineOptions, *MODEL, "speculate"],
    cases: Annotated[
        str | None, Option("--cases", metavar="BxT,...", help="Sequences x tokens each, as in 1x1,256x1,1x8192.")
    ] = None,
    mode: Annotated[
        BenchMode | None,
        Option(
            "--mode",
            help="Time forward passes (the default), sampled generation, rounds of speculation beside plain steps, or "
            "one layer's WKV or attention kernels.",
        ),
    ] = None,
    guesses: Annotated[
        int | None, Option("--guesses", metavar="N", min=1, max=MOST_GUESSES, help="With --mode rounds: in each (3).")
    ] = None,
    url: Annotated[
        str | None, Option("--url", metavar="URL", help="Time sampled streams from a running server instead.")
    ] = None,
    api_key: Annotated[
        str | None, Option("--api-key", envvar="RWKV7_API_KEY", metavar="KEY", help="With --url: the server's key.")
    ] = None,
    prompt_tokens: Annotated[
        int | None,
        Option("--prompt-tokens", metavar="N", min=1, help="Each prompt's length (64), or the mean at a rate (600)."),
    ] = None,
    request_rate: Annotated[
        float | None,
        Option("--request-rate", metavar="RATE", help="With --url: send RATE requests a second, of mixed lengths."),
    ] = None,
    num_prompts: Annotated[
        int | None, Option("--num-prompts", metavar="N", min=1, help="With --request-rate: how many to send (1000).")
    ] = None,
    output_tokens: Annotated[
        int | None, Option("--output-tokens", metavar="N", min=1, help="With --request-rate: the mean reply (230).")
    ] = None,
    seed: Annotated[
        int, Option("--seed", metavar="N", help="With --request-rate: the seed of the arrivals and the lengths.")
    ] = 0,
    long_prompt: Annotated[
        int | None, Option("--long-prompt", metavar="N", min=1, help="With --url: send N tokens beside the streams.")
    ] = None,
    same_machine: Annotated[
        bool, Option("--same-machine", help="With --url: the server runs --model here, so report shares of the limit.")
    ] = False,
    peers: Annotated[
        bool,
        Option(
            "--peers",
            help="Also time the rwkv package and llama.cpp (forward), flash-linear-attention (wkv), or PyTorch's "
            "scaled_dot_product_attention (attention).",
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure speed."""
    mode = mode or (BenchMode.generate if url else BenchMode.forward)
    if url and mode != BenchMode.generate:
        raise BadParameter("a server can only be timed generating", param_hint="--mode")
    if long_prompt and not url:
        raise BadParameter("it needs --url", param_hint="--long-prompt")
    if same_machine and not (url and engine.model):
        raise BadParameter("it needs --url, and the server's --model", param_hint="--same-machine")
    if guesses and mode != BenchMode.rounds:
        raise BadParameter("it needs --mode rounds", param_hint="--guesses")
    if peers and mode not in (BenchMode.forward, BenchMode.wkv, BenchMode.attention):
        raise BadParameter("peers are timed in the modes forward, wkv and attention", param_hint="--peers")
    if request_rate is not None:
        if cases or long_prompt or same_machine:
            raise BadParameter("it excludes --cases, --long-prompt and --same-machine", param_hint="--request-rate")
        given = {"requests": num_prompts, "prompt_tokens": prompt_tokens, "output_tokens": output_tokens, "seed": seed}
        _bench_traffic(url, api_key, request_rate, given, as_json)
        return
    if num_prompts or output_tokens:
        raise BadParameter("it needs --request-rate", param_hint="--num-prompts" if num_prompts else "--output-tokens")
    prompt_tokens = prompt_tokens or 64
    chosen = parse_cases(cases or _CASES[mode])
    hardware = None
    if same_machine:
        from rwkv7.bench import roofline

        hardware = roofline.shape_and_backend(engine)  # now, so that a wrong model wastes no run
    if url:
        from rwkv7.bench.http import time_server

        results = time_server(url, chosen, prompt_tokens, long_prompt, api_key)
    elif mode == BenchMode.generate:
        from rwkv7.bench.generate import time_generation

        results = time_generation(engine, chosen, prompt_tokens)
    elif mode == BenchMode.rounds:
        from rwkv7.bench.rounds import time_rounds

        results = time_rounds(engine, chosen, prompt_tokens, guesses or 3)
    else:
        from rwkv7.bench.attention import time_attention
        from rwkv7.bench.forward import time_forward
        from rwkv7.bench.wkv import time_wkv

        timers = {BenchMode.forward: time_forward, BenchMode.wkv: time_wkv, BenchMode.attention: time_attention}
        results = timers[mode](replace(engine, speculate="off"), chosen, peers)
    if hardware:
        roofline.add_generation_shares(results, prompt_tokens, *hardware)
    if as_json:
        print(json.dumps([result.as_json() for result in results], indent=2))
    else:
        _print_table([result.as_json() | result.peers for result in results])


def _bench_traffic(url: str | None, key: str | None, rate: float, given: dict[str, int | None], as_json: bool) -> None:
    from rwkv7.bench.traffic import Traffic, time_traffic

    if not url:
        raise BadParameter("it needs --url", param_hint="--request-rate")
    if not rate > 0:  # which NaN is not, either
        raise BadParameter("it must be more than 0", param_hint="--request-rate")
    traffic = Traffic(rate, **{name: value for name, value in given.items() if value is not None})
    figures = time_traffic(url, traffic, key)
    if as_json:
        print(json.dumps([figures], indent=2))
    else:
        _print_table([figures])
        for cause, count in figures["failures"].items():
            print(f"{count:,} failed: {cause}")


def _print_table(rows: list[dict[str, Any]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    shown = [name for name in _COLUMNS if any(name in row for row in rows)]
    table = Table(*(Column(_COLUMNS[name][0], justify="right") for name in shown), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(format(row[name], _COLUMNS[name][1]) if name in row else "" for name in shown))
    Console().print(table)
