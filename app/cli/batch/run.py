"""Running a file's requests through the engine, with its batch kept full."""

import asyncio
import json
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from rwkv7.cli.batch.formats import BatchResponse, BatchResult
from rwkv7.cli.batch.input import BatchInput, BatchOptions, BatchRequest, read_batch
from rwkv7.cli.batch.output import BatchOutput, open_output
from rwkv7.cli.progress import BatchProgress
from rwkv7.cli.terminal import notice
from rwkv7.errors import EngineError, RequestError
from rwkv7.sampling_params import SAMPLING_FIELDS
from rwkv7.server.protocols.openai.body import CompletionBody
from rwkv7.server.protocols.writer import ResponseWriter
from rwkv7.service.generation import Generation
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service
from rwkv7.states.names import digest

_Prepare = Callable[[BatchRequest], tuple[Generation, ResponseWriter]]


def run_file(source: Path, target: Path | None, options: BatchOptions) -> None:
    """Write the results that `target` still lacks, or else all of them to standard output."""
    batch = read_batch(source, options)
    total = len(batch.requests)
    with suppress(OSError):  # an output that cannot be looked at is reported when it is opened
        if target and target.samefile(source):
            raise RequestError(f"--output is the input file, {source}. Choose another name.")
    with open_output(target, batch, _recorded(options)) as output:
        if output.count:
            notice(f"{target} holds {output.count:,} of {total:,} results already.")
        try:
            # In a process of its own, the engine never waits for the tokenizer or the writer.
            with closing(Service.load(options.engine, isolated=True)) as service:
                _run_batch(service, batch, options, output)
        except KeyboardInterrupt:
            if target:
                notice(f"Stopped with {output.count:,} of {total:,} results saved. The same command goes on.")
            raise


def _recorded(options: BatchOptions) -> Any:
    """Return the options that the results depend on, as they read back from JSON."""
    engine = options.engine
    given = {"chat": options.chat, "state": options.state, "template": engine.template, "tokenizer": engine.tokenizer}
    given |= asdict(options.params)
    given |= {f"{role}_column": name for role, name in options.columns.given().items()}
    changed = {name: value for name, value in given.items() if value is not None and value is not False}
    return json.loads(json.dumps(changed))


def _run_batch(service: Service, batch: BatchInput, options: BatchOptions, output: BatchOutput) -> None:
    engine = service.engine
    fingerprint = digest([engine.fingerprint, sorted(engine.states.items())]) if engine.states else engine.fingerprint
    output.begin(engine.name, fingerprint)
    # A second batch waits inside the engine, so a slot is filled in the step after it falls free.
    window = 2 * engine.stats().slots
    prepare = partial(_prepare, service, options, batch.is_openai)
    failed = 0

    def count(result: BatchResult) -> None:
        nonlocal failed
        if isinstance(result, RequestError):
            failed += 1
            progress.add(0)
        else:
            progress.add(sum(len(reply.token_ids) for reply in result.replies))

    with BatchProgress(output.count, len(batch.requests), draw=not output.on_terminal) as progress:
        asyncio.run(run_in_order(batch.requests[output.count :], prepare, window, count, output.write))
    notice(f"[{progress.summary}]")
    if failed:
        notice(f"Warning: {failed:,} of the requests failed. Their lines of the output hold the errors.")


async def run_in_order(
    requests: Sequence[BatchRequest],
    prepare: _Prepare,
    window: int,
    on_finish: Callable[[BatchResult], None],
    write: Callable[[BatchResult], None],
) -> None:
    """Run up to `window` requests at once, and `write` their results in order.

    A new request starts as each ends, so a long reply holds up the output but never the engine. `on_finish` gets each
    result as soon as it is known.
    """
    waiting = enumerate(requests)
    finished: dict[int, BatchResult] = {}
    written = 0

    async def work() -> None:
        nonlocal written
        for index, request in waiting:
            finished[index] = await _run(request, prepare)
            on_finish(finished[index])
            while written in finished:
                write(finished.pop(written))
                written += 1

    await asyncio.gather(*(work() for _ in range(window)))


async def _run(request: BatchRequest, prepare: _Prepare) -> BatchResult:
    try:
        generation, writer = prepare(request)
        async with generation:
            async for _ in generation:
                pass
    except RequestError as error:
        return error
    except EngineError as error:
        raise EngineError(f"{request.row.place}: {error}") from None
    return BatchResponse(generation.replies, writer)


def _prepare(
    service: Service, options: BatchOptions, is_openai: bool, request: BatchRequest
) -> tuple[Generation, ResponseWriter]:
    body, defaults = request.body, options.params
    if isinstance(body, RequestError):
        raise body
    if isinstance(body, CompletionBody) and not is_openai and defaults.max_tokens is None:
        # As for one prompt, and not OpenAI's 16.
        limit = max(SAMPLING_FIELDS["max_tokens"].default, body.params(defaults).min_tokens or 0)
        defaults = replace(defaults, max_tokens=limit)
    state = body.state or options.state
    base = GenerationRequest(params=defaults, state=state, add_special_tokens=body.add_special_tokens is not False)
    return body.prepare(service, base, state or service.engine.name)
