"""Running a file's tasks through the engine, with its batch kept full."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from queue import SimpleQueue

from rwkv7.chat.reply import Reply
from rwkv7.cli.batch_input import Task
from rwkv7.cli.batch_output import Results
from rwkv7.cli.progress import BatchProgress
from rwkv7.cli.terminal import notice
from rwkv7.engine.errors import EngineError, RequestError
from rwkv7.sessions.job import Job
from rwkv7.sessions.service import Service


def run_batch(service: Service, tasks: Sequence[Task], results: Results) -> None:
    """Write the results that are still missing."""
    results.begin(service.engine.name, service.engine.fingerprint)
    # A second batch waits inside the engine, so a slot is filled in the step after it falls free.
    window = 2 * service.engine.usage().slots
    with BatchProgress(results.count, len(tasks), draw=not results.on_terminal) as progress:
        replies = run_in_order(
            service, tasks[results.count :], window, lambda reply: progress.add(len(reply.token_ids))
        )
        with closing(replies):
            for reply in replies:
                results.write(_result(reply))
    notice(f"[{progress.summary}]")


def run_in_order(
    service: Service, tasks: Sequence[Task], window: int, on_finish: Callable[[Reply], None]
) -> Generator[Reply, None, None]:
    """Yield each task's reply, in order. Up to `window` tasks run at once, and a new one starts as each ends.

    So a long reply holds up the output, but never the engine. `on_finish` hears of each reply as soon as it is whole.
    """
    waiting = enumerate(tasks)
    running: dict[int, Job] = {}
    finished: dict[int, Reply] = {}
    woken: SimpleQueue[int] = SimpleQueue()
    try:
        for due in range(len(tasks)):
            while due not in finished:
                for index, task in islice(waiting, window - len(running)):
                    with _blaming(task):
                        running[index] = _job(service, task)
                        running[index].start(partial(woken.put, index), streaming=False)
                if (job := running.get(index := woken.get())) is None:
                    continue  # an earlier wake-up collected its end
                with _blaming(tasks[index]):
                    job.collect()
                if job.done:
                    running.pop(index).close()
                    finished[index] = job.replies[0]
                    on_finish(finished[index])
            yield finished.pop(due)
    finally:
        for job in running.values():
            job.close()


def _result(reply: Reply) -> dict[str, object]:
    return {
        "text": reply.text,
        "finish_reason": reply.finish_reason,
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": len(reply.token_ids),
    }


def _job(service: Service, task: Task) -> Job:
    if task.messages is None:
        return service.complete([task.prompt], task.params)
    return service.chat(task.messages, task.params)


@contextmanager
def _blaming(task: Task) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{task.place}: {error}") from None
    except EngineError as error:
        raise EngineError(f"{task.place}: {error}") from None
