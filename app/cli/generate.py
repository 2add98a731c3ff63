"""`rwkv7 generate`."""

import sys
from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from rwkv7.cli import options
from rwkv7.cli.terminal import decode_input, print_reply
from rwkv7.engine.errors import RequestError
from rwkv7.engine.options import EngineOptions
from rwkv7.engine.params import SamplingParams


def generate(
    prompt: Annotated[str | None, Argument(help="By default, standard input.")] = None,
    chat: Annotated[bool, Option("--chat", help="Answer the prompt as a chat message.")] = False,
    max_tokens: options.MaxTokensOption = None,
    temperature: options.TemperatureOption = None,
    top_p: options.TopPOption = None,
    top_k: options.TopKOption = None,
    seed: options.SeedOption = None,
    stop: options.StopOption = None,
    model: options.ModelOption = None,
    template: options.TemplateOption = None,
    tokenizer: options.TokenizerOption = None,
    device: options.DeviceOption = None,
    dtype: options.DtypeOption = None,
    state_dtype: options.StateDtypeOption = None,
) -> None:
    """Continue a text, or answer one message."""
    from rwkv7.sessions.service import Service

    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, stop=stop
    )
    text = _read_standard_input() if prompt is None else prompt
    engine_options = EngineOptions(
        model=model, tokenizer=tokenizer, device=device, dtype=dtype, state_dtype=state_dtype, max_batch=1
    )
    with closing(Service.load(engine_options, template)) as service:
        if chat:
            print_reply(service.chat([{"role": "user", "content": text}], params))
        else:
            print_reply(service.complete([text], params))


def _read_standard_input() -> str:
    data = b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read()
    if not data:
        raise RequestError("No prompt: give one as an argument or on standard input.")
    return decode_input(data)
