"""The engine's own thread of work: take messages, plan a step, launch it, report the one before."""

from collections.abc import Callable
from queue import SimpleQueue

from rwkv7.engine.executor import Executor
from rwkv7.engine.messages import Cancel, Command, Submit, Update
from rwkv7.engine.scheduler import Scheduler, Step


def run_loop(executor: Executor, inbox: SimpleQueue[Command], report: Callable[[list[Update]], None]) -> None:
    """Serve until None arrives. `report` is called after every step, with all of that step's updates."""
    scheduler = Scheduler(executor.limits, executor.info.tokenizer.pieces)
    under_way: list[tuple[Step, Callable[[], list[int]]]] = []
    # A GPU is given its next step before the host looks at the last. A CPU has nothing to overlap with.
    lead = 1 if executor.placement.card else 0
    with executor.active():
        while _take_commands(inbox, scheduler, wait=scheduler.idle and not under_way):
            if step := scheduler.plan():
                under_way.append((step, executor.launch(step)))
            while len(under_way) > (lead if step else 0):
                done, tokens = under_way.pop(0)
                report(scheduler.complete(done, tokens()))


def _take_commands(inbox: SimpleQueue[Command], scheduler: Scheduler, wait: bool) -> bool:
    """False once the engine is to stop."""
    for _ in range(inbox.qsize() or wait):
        match inbox.get():
            case Submit(requests):
                for request_id, request in requests.items():
                    scheduler.add(request_id, request)
            case Cancel(request_id):
                scheduler.remove(request_id)
            case None:
                return False
    return True
