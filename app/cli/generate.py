"""`rwkv7 generate`."""

import dataclasses
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rwkv7.cli import options
from rwkv7.cli.terminal import decode_input, notice, print_reply
from rwkv7.engine.options import EngineOptions
from rwkv7.errors import RequestError
from rwkv7.sampling_params import SamplingParams

if TYPE_CHECKING:
    from rwkv7.cli.batch_input import InputOptions


def generate(
    prompt: Annotated[str | None, Argument(help="By default, standard input.")] = None,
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
    encoding: options.EncodingOption = None,
    question_column: options.QuestionColumnOption = None,
    system_column: options.SystemColumnOption = None,
    text_column: options.TextColumnOption = None,
    states: Annotated[
        list[str] | None,
        Option("--state", metavar="NAME=FILE", help='A tuned state that lines of --input name as "state". Repeatable.'),
    ] = None,
    allow_state_mismatch: options.AllowStateMismatchOption = False,
    max_tokens: options.MaxTokensOption = None,
    temperature: options.TemperatureOption = None,
    top_p: options.TopPOption = None,
    top_k: options.TopKOption = None,
    seed: options.SeedOption = None,
    stop: options.StopOption = None,
    max_batch: options.MaxBatchOption = None,
    model: options.ModelOption = None,
    template: options.TemplateOption = None,
    tokenizer: options.TokenizerOption = None,
    device: options.DeviceOption = None,
    dtype: options.DtypeOption = None,
    state_dtype: options.StateDtypeOption = None,
    quantize: options.QuantizeOption = None,
) -> None:
    """Continue a text, answer one message, or run a file of prompts."""
    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, stop=stop or None
    )
    engine_options = EngineOptions(
        model=model,
        tokenizer=tokenizer,
        device=device,
        dtype=dtype,
        state_dtype=state_dtype,
        quantize=quantize,
        max_batch=max_batch,
        states=options.named_states(states),
        allow_state_mismatch=allow_state_mismatch,
    )
    if source is None:
        if target is not None:
            raise RequestError("--output needs --input. To save one reply, redirect standard output.")
        if encoding or question_column or system_column or text_column or states:
            raise RequestError("--encoding, --state and the options that name columns need --input.")
        _run_prompt(_read_standard_input() if prompt is None else prompt, chat, params, engine_options, template)
        return
    if prompt is not None:
        raise RequestError("Give a prompt or --input, not both.")

    from rwkv7.cli.batch_input import InputOptions
    from rwkv7.cli.layouts import Columns

    columns = Columns(question=question_column, system=system_column, text=text_column)
    reading = InputOptions(encoding, columns, chat, dict(engine_options.states))
    _run_file(source, None if target == Path("-") else target, reading, params, engine_options, template)


def _run_prompt(
    text: str, chat: bool, params: SamplingParams, engine_options: EngineOptions, template: str | None
) -> None:
    from rwkv7.chat.messages import Message
    from rwkv7.service.request import GenerationRequest
    from rwkv7.service.service import Service

    if chat:
        request = GenerationRequest(messages=[Message("user", text)], params=params)
    else:
        request = GenerationRequest(prompts=[text], params=params)
    with closing(Service.load(dataclasses.replace(engine_options, max_batch=1), template)) as service:
        print_reply(service.prepare(request))


def _run_file(
    source: Path,
    target: Path | None,
    reading: "InputOptions",
    params: SamplingParams,
    engine_options: EngineOptions,
    template: str | None,
) -> None:
    from rwkv7.cli.batch import run_batch
    from rwkv7.cli.batch_input import read_batch
    from rwkv7.cli.batch_output import open_results
    from rwkv7.service.service import Service

    batch = read_batch(source, reading)
    total = len(batch.tasks)
    with suppress(OSError):  # an output that cannot be looked at is reported when it is opened
        if target and target.samefile(source):
            raise RequestError(f"--output is the input file, {source}. Choose another name.")
    # What the results depend on, besides their input and the model.
    given = {"chat": reading.chat, "template": template, "tokenizer": engine_options.tokenizer}
    given |= dataclasses.asdict(params) | {f"{role}_column": name for role, name in vars(reading.columns).items()}
    recorded = {name: value for name, value in given.items() if value is not None and value is not False}
    with open_results(target, batch, recorded) as results:
        if results.count:
            notice(f"{target} holds {results.count:,} of {total:,} results already.")
        try:
            # In a process of its own, the engine never waits for the tokenizer or the writer.
            with closing(Service.load(engine_options, template, isolated=True)) as service:
                run_batch(service, batch, params, results)
        except KeyboardInterrupt:
            if target:
                notice(f"Stopped with {results.count:,} of {total:,} results saved. The same command goes on.")
            raise


def _read_standard_input() -> str:
    data = b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read()
    if not data:
        raise RequestError("No prompt: give one as an argument or on standard input.")
    return decode_input(data)
