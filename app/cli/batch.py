"""Running a file's requests through the engine, with its batch kept full."""

import asyncio
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

from rwkv7.cli.batch_formats import Answer, Outcome
from rwkv7.cli.batch_input import Batch, Task
from rwkv7.cli.batch_output import Results
from rwkv7.cli.progress import BatchProgress
from rwkv7.cli.terminal import notice
from rwkv7.errors import EngineError, RequestError
from rwkv7.sampling_params import Sampling, SamplingParams
from rwkv7.server.protocols.choices import CompletionBody
from rwkv7.server.protocols.wire import Wire
from rwkv7.service.generation import Generation
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service
from rwkv7.states.names import digest

Prepare = Callable[[Task], tuple[Generation, Wire]]


def run_batch(service: Service, batch: Batch, defaults: SamplingParams, results: Results) -> None:
    """Write the results that are still missing. `defaults` fill in what a line leaves open."""
    engine = service.engine
    fingerprint = digest([engine.fingerprint, sorted(engine.states.items())]) if engine.states else engine.fingerprint
    results.begin(engine.name, fingerprint)
    # A second batch waits inside the engine, so a slot is filled in the step after it falls free.
    window = 2 * engine.usage().slots
    prepare = partial(_prepare, service, defaults, batch.is_openai)
    failed = 0

    def count(outcome: Outcome) -> None:
        nonlocal failed
        failed += isinstance(outcome, RequestError)
        progress.add(_tokens(outcome))

    with BatchProgress(results.count, len(batch.tasks), draw=not results.on_terminal) as progress:
        asyncio.run(run_in_order(batch.tasks[results.count :], prepare, window, count, results.write))
    notice(f"[{progress.summary}]")
    if failed:
        notice(f"Warning: {failed:,} of the requests failed. Their lines of the output hold the errors.")


async def run_in_order(
    tasks: Sequence[Task],
    prepare: Prepare,
    window: int,
    on_finish: Callable[[Outcome], None],
    write: Callable[[Outcome], None],
) -> None:
    """Run up to `window` tasks at once, and `write` their outcomes in order.

    A new task starts as each ends, so a long reply holds up the output but never the engine. `on_finish` gets each
    outcome as soon as it is known.
    """
    waiting = enumerate(tasks)
    finished: dict[int, Outcome] = {}
    written = 0

    async def work() -> None:
        nonlocal written
        for index, task in waiting:
            finished[index] = await _run(task, prepare)
            on_finish(finished[index])
            while written in finished:
                write(finished.pop(written))
                written += 1

    await asyncio.gather(*(work() for _ in range(window)))


async def _run(task: Task, prepare: Prepare) -> Outcome:
    try:
        generation, wire = prepare(task)
        async with generation:
            async for _ in generation:
                pass
    except RequestError as error:
        return error
    except EngineError as error:
        raise EngineError(f"{task.record.place}: {error}") from None
    return Answer(generation.replies, wire)


def _prepare(service: Service, defaults: SamplingParams, is_openai: bool, task: Task) -> tuple[Generation, Wire]:
    body = task.body
    if isinstance(body, RequestError):
        raise body
    if isinstance(body, CompletionBody) and not is_openai and defaults.max_tokens is None:
        limit = max(Sampling.max_tokens, body.params().min_tokens or 0)  # as for one prompt, and not OpenAI's 16
        defaults = dataclasses.replace(defaults, max_tokens=limit)
    base = GenerationRequest(params=defaults, state=body.state, add_special_tokens=body.add_special_tokens is not False)
    return body.prepare(service, base, body.state or service.engine.name)


def _tokens(outcome: Outcome) -> int:
    return 0 if isinstance(outcome, RequestError) else sum(len(reply.token_ids) for reply in outcome.replies)
