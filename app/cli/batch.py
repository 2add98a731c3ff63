"""Running a file's requests through the engine, with its batch kept full."""

import dataclasses
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from queue import SimpleQueue

from rwkv7.cli.batch_formats import Answer, Outcome
from rwkv7.cli.batch_input import Batch, Task
from rwkv7.cli.batch_output import Results
from rwkv7.cli.progress import BatchProgress
from rwkv7.cli.terminal import notice
from rwkv7.errors import EngineError, RequestError
from rwkv7.sampling_params import Sampling, SamplingParams
from rwkv7.server.protocols.choices import CompletionBody
from rwkv7.server.protocols.wire import Wire
from rwkv7.service.generation import Job
from rwkv7.service.request import Context
from rwkv7.service.service import Service
from rwkv7.states.names import digest

Prepare = Callable[[Task], tuple[Job, Wire]]


def run_batch(service: Service, batch: Batch, defaults: SamplingParams, results: Results) -> None:
    """Write the results that are still missing. `defaults` fill in what a line leaves open."""
    engine = service.engine
    fingerprint = digest([engine.fingerprint, sorted(engine.states.items())]) if engine.states else engine.fingerprint
    results.begin(engine.name, fingerprint)
    # A second batch waits inside the engine, so a slot is filled in the step after it falls free.
    window = 2 * engine.usage().slots
    tasks, failed = batch.tasks[results.count :], 0
    prepare = partial(_prepare, service, defaults, batch.is_openai)
    with BatchProgress(results.count, len(batch.tasks), draw=not results.on_terminal) as progress:
        outcomes = run_in_order(tasks, prepare, window, lambda outcome: progress.add(_tokens(outcome)))
        with closing(outcomes):
            for outcome in outcomes:
                results.write(outcome)
                failed += isinstance(outcome, RequestError)
    notice(f"[{progress.summary}]")
    if failed:
        notice(f"Warning: {failed:,} of the requests failed. Their lines of the output hold the errors.")


def run_in_order(
    tasks: Sequence[Task], prepare: Prepare, window: int, on_finish: Callable[[Outcome], None]
) -> Generator[Outcome, None, None]:
    """Yield each task's outcome, in order. Up to `window` tasks run at once, and a new one starts as each ends.

    So a long reply holds up the output, but never the engine. `on_finish` gets each outcome as soon as it is known.
    """
    waiting = enumerate(tasks)
    running = _Running(prepare, on_finish)
    with closing(running):
        for due in range(len(tasks)):
            while due not in running.finished:
                for index, task in islice(waiting, window - len(running.jobs)):
                    running.start(index, task)
                if running.jobs:
                    running.wait()
            yield running.finished.pop(due)


class _Running:
    """The tasks that are in the engine, and the outcomes of those that have left it, by index."""

    def __init__(self, prepare: Prepare, on_finish: Callable[[Outcome], None]) -> None:
        self.jobs: dict[int, tuple[Task, Job, Wire]] = {}
        self.finished: dict[int, Outcome] = {}
        self._prepare = prepare
        self._on_finish = on_finish
        self._woken: SimpleQueue[int] = SimpleQueue()

    def start(self, index: int, task: Task) -> None:
        try:
            job, wire = self._prepare(task)
            self.jobs[index] = task, job, wire
            job.start(partial(self._woken.put, index), streaming=False)
        except RequestError as error:
            self._finish(index, error)
        except EngineError as error:
            raise EngineError(f"{task.record.place}: {error}") from None

    def wait(self) -> None:
        """Block until the engine has news of a task, and take that in."""
        index = self._woken.get()
        if index not in self.jobs:
            return  # an earlier wake-up collected its end
        task, job, wire = self.jobs[index]
        try:
            job.collect()
            if job.blocked:
                job.proceed()
            if job.done:
                self._finish(index, Answer(job.replies, wire))
        except RequestError as error:
            self._finish(index, error)
        except EngineError as error:
            raise EngineError(f"{task.record.place}: {error}") from None

    def close(self) -> None:
        for _, job, _ in self.jobs.values():
            job.close()

    def _finish(self, index: int, outcome: Outcome) -> None:
        if index in self.jobs:
            _, job, _ = self.jobs.pop(index)
            job.close()
        self.finished[index] = outcome
        self._on_finish(outcome)


def _prepare(service: Service, defaults: SamplingParams, is_openai: bool, task: Task) -> tuple[Job, Wire]:
    body = task.body
    if isinstance(body, RequestError):
        raise body
    if isinstance(body, CompletionBody) and not is_openai and defaults.max_tokens is None:
        limit = max(Sampling.max_tokens, body.params().min_tokens or 0)  # as for one prompt, and not OpenAI's 16
        defaults = dataclasses.replace(defaults, max_tokens=limit)
    context = Context(state=body.state, add_special_tokens=body.add_special_tokens is not False)
    return body.prepare(service, context, body.state or service.engine.name, defaults)


def _tokens(outcome: Outcome) -> int:
    return 0 if isinstance(outcome, RequestError) else sum(len(reply.token_ids) for reply in outcome.replies)
