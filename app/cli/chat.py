"""`rwkv7 chat`."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Annotated

from typer import Option

from rwkv7.cli import options
from rwkv7.cli.terminal import decode_input, notice, print_reply
from rwkv7.engine.options import EngineOptions
from rwkv7.engine.params import SamplingParams


def chat(
    system: Annotated[str | None, Option("--system", metavar="TEXT", help="The system message.")] = None,
    max_tokens: options.MaxTokensOption = None,
    temperature: options.TemperatureOption = None,
    top_p: options.TopPOption = None,
    top_k: options.TopKOption = None,
    seed: options.SeedOption = None,
    model: options.ModelOption = None,
    template: options.TemplateOption = None,
    tokenizer: options.TokenizerOption = None,
    device: options.DeviceOption = None,
    dtype: options.DtypeOption = None,
    state_dtype: options.StateDtypeOption = None,
) -> None:
    """Talk to a model in the terminal."""
    from rwkv7.sessions.context import Context
    from rwkv7.sessions.service import Service

    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed)
    engine_options = EngineOptions(
        model=model, tokenizer=tokenizer, device=device, dtype=dtype, state_dtype=state_dtype, max_batch=1
    )
    preamble = [{"role": "system", "content": system}] if system else []
    interactive = sys.stdin.isatty()
    with closing(Service.load(engine_options, template)) as service:
        for line in _typed_lines() if interactive else map(decode_input, sys.stdin.buffer):
            if not line.strip():
                continue
            try:
                print_reply(
                    service.chat([*preamble, {"role": "user", "content": line}], params, Context(session_id="chat"))
                )
            except KeyboardInterrupt:
                if not interactive:
                    raise
                notice("[Stopped. This turn is not remembered.]")


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)

    notice("Ctrl-C stops a reply. Ctrl-D leaves.")
    while True:
        try:
            if sys.stdout.isatty():
                line = input("\n> ")
            else:
                print("\n> ", end="", file=sys.stderr, flush=True)
                line = input()
        except KeyboardInterrupt:
            notice("\n[Ctrl-D leaves.]")
        except EOFError:
            notice("")
            return
        else:
            yield line
