"""`rwkv7 generate`."""

import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rwkv7.cli.flags import MODEL, EncodingFlag, names_state, with_states
from rwkv7.cli.terminal import decode_input, print_reply
from rwkv7.errors import RequestError
from rwkv7.options.datasets import ColumnNames
from rwkv7.options.engine import EngineOptions
from rwkv7.sampling_params import SamplingParams


def generate(
    prompt: Annotated[str | None, Argument(help="By default, standard input.")] = None,
    *,
    chat: Annotated[bool, Option("--chat", help="Answer the prompt as a chat message.")] = False,
    source: Annotated[
        Path | None,
        Option("--input", metavar="FILE", help="Run a file of prompts as a batch: JSON, CSV, TSV or plain text."),
    ] = None,
    target: Annotated[
        Path | None,
        Option(
            "--output",
            metavar="FILE",
            help="Where the results of --input go, as JSON Lines. An interrupted run goes on from what it holds.",
        ),
    ] = None,
    states: Annotated[
        list[str] | None,
        Option(
            "--state",
            metavar="[NAME=]FILE",
            help="Start from this tuned state. With --input, NAME=FILE is repeatable, and for the lines that name it.",
        ),
    ] = None,
    encoding: EncodingFlag = None,
    columns: Annotated[ColumnNames, "question", "system", "text"],
    params: SamplingParams,
    engine: Annotated[EngineOptions, *MODEL, "speculate", "template", "max_batch", "allow_state_mismatch"],
) -> None:
    """Continue a text, answer one message, or run a file of prompts."""
    states = states or []
    engine = with_states(engine, states)
    named = zip(states, engine.states, strict=True)
    starts = [name for given, (name, _) in named if source is None or not names_state(given)]
    if len(starts) > 1:
        raise RequestError("A prompt starts from one --state. For others, use --input and give each as NAME=FILE.")
    state = starts[0] if starts else None

    if source is None:
        if target is not None:
            raise RequestError("--output needs --input. To save one reply, redirect standard output.")
        if encoding or columns.given():
            raise RequestError("--encoding and the options that name columns need --input.")
        _run_prompt(_read_standard_input() if prompt is None else prompt, chat, params, state, engine)
        return
    if prompt is not None:
        raise RequestError("Give a prompt or --input, not both.")

    from rwkv7.cli.batch.input import BatchOptions
    from rwkv7.cli.batch.run import run_file

    options = BatchOptions(engine, params, state, chat, encoding, columns)
    run_file(source, None if target == Path("-") else target, options)


def _run_prompt(text: str, chat: bool, params: SamplingParams, state: str | None, engine: EngineOptions) -> None:
    from rwkv7.chat.messages import Message
    from rwkv7.service.request import GenerationRequest
    from rwkv7.service.service import Service

    if chat:
        request = GenerationRequest(messages=[Message("user", text)], params=params, state=state)
    else:
        request = GenerationRequest(prompts=[text], params=params, state=state)
    with closing(Service.load(replace(engine, max_batch=1))) as service:
        print_reply(service.prepare(request))


def _read_standard_input() -> str:
    data = b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read()
    if not data:
        raise RequestError("No prompt: give one as an argument or on standard input.")
    return decode_input(data)
