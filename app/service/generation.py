"""The running call that every front end gets back."""

import itertools
import logging
from array import array
from collections import deque
from collections.abc import Generator, Sequence
from concurrent import futures
from contextlib import closing
from functools import partial
from typing import Self

from rwkv7 import thread_offload
from rwkv7.chat.reply import Reply
from rwkv7.chat.reply_parser import ParsedReply
from rwkv7.copying import replace
from rwkv7.engine.client import Engine
from rwkv7.engine.messages import EngineRequest, Update
from rwkv7.errors import EngineError, RequestError, StateMissing
from rwkv7.service.context_length import prompt_length, within_context
from rwkv7.service.generation_waiters import LoopWaiter, ThreadWaiter, Waiter, complete
from rwkv7.service.request import SEQUENCE_COST, GenerationRequest
from rwkv7.service.turn import PendingTurn

logger = logging.getLogger(__name__)

_call_numbers = itertools.count()
_NOT_STARTED = ThreadWaiter()  # nobody waits on it


class Generation:
    """The replies to one request, and the engine requests that make them. It holds nothing until it is started.

    In an event loop, use `async with generation:` and inside it `async for changed in generation:`. Otherwise iterate
    over it, or call `wait`. Each round gives the replies that have changed. Leaving early cancels what still runs.

    It alone knows of follow-up requests, of states that have left the cache, and of commits. With a `turn`, its one
    reply is committed before the round that shows its end, so no turn is acknowledged and then missing. With
    `keep_partial`, a reply that has begun is committed on leaving early.
    """

    def __init__(
        self,
        engine: Engine,
        request: GenerationRequest,
        replies: Sequence[Reply],
        engine_requests: Sequence[EngineRequest],
        turn: PendingTurn | None = None,
    ) -> None:
        """`engine_requests` has the first of each reply, or is empty if the replies are known already."""
        self.replies = replies
        self.engine_requests = engine_requests
        self.prompt_size = _prompt_size(engine_requests)
        if replies and isinstance(replies[0], ParsedReply):  # each choice's follow-up has a copy of the prompt
            self.prompt_size *= len(replies)
        self.done = False
        self._engine = engine
        self._turn = turn
        self._owner, self._call = request.owner, next(_call_numbers)
        self._keeps_partial = request.keep_partial
        follows_tokens = request.stream or request.keep_partial
        self._wakes_for_each_token = follows_tokens or any(reply.stops_itself for reply in replies)
        self._waiter: Waiter = _NOT_STARTED
        self._running: dict[int, tuple[Reply, EngineRequest]] = {}  # by the engine's id
        self._updates: deque[Update] = deque()
        self._commit: futures.Future[None] | None = None
        self._interruption: Exception | None = None
        self._closed = False

    async def __aenter__(self) -> Self:
        await self._start(LoopWaiter())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._leave()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Reply]:
        if self.done:
            raise StopAsyncIteration
        await self._waiter.wait()
        changed = await self._apply_updates() if self.engine_requests else list(self.replies)
        if self._closed:
            raise self._take_interruption()
        if not self._running:
            if self._turn:
                await self._commit_turn(self._turn)
            self.done = True
        return changed

    def __iter__(self) -> Generator[list[Reply], None, None]:
        self._wakes_for_each_token = True  # even for a caller that only waits, so that its work overlaps the device's
        try:
            complete(self._start(ThreadWaiter()))
            while not self.done:
                yield complete(self.__anext__())
        finally:
            self.close()
            if self._has_partial_reply():  # otherwise use no global: Python may be exiting, and have cleared them
                complete(self._leave())
            if self._commit:  # after Ctrl-C, the caller can then see whether the turn was kept
                futures.wait([self._commit])

    def wait(self) -> Sequence[Reply]:
        """Block until every reply has ended."""
        for _ in self:
            pass
        return self.replies

    def stream_text(self) -> Generator[str, None, None]:
        """Yield the text of a single reply as it comes. Closing the iterator cancels the generation."""
        with closing(self.__iter__()) as rounds:
            for _ in rounds:
                text = self.replies[0].take_text()
                if text:
                    yield text

    @property
    def pending_updates(self) -> int:
        """How many updates have arrived since the last round."""
        return len(self._updates)

    def progress(self) -> tuple[int, int]:
        """Return how many tokens of the first prompt have been read, and how many it has. Any thread may ask."""
        first = self.replies[0]
        if first.token_ids or first.finish_reason:
            return first.prompt_tokens, first.prompt_tokens
        positions = [
            max(self._engine.progress(request_id), request.offset)
            for request_id, (reply, request) in self._running.copy().items()
            if reply is first
        ]
        return max(positions, default=0), first.prompt_tokens

    def wake(self) -> None:
        """Bring on the next round, even if nothing has changed."""
        self._waiter.wake()

    def interrupt(self, error: Exception) -> None:
        """Cancel what still runs, and have the next round raise `error`. A commit that is under way is finished."""
        self._interruption = error
        self.close()
        self.wake()

    def close(self) -> None:
        """Cancel what still runs, and let the next turn into the session."""
        self._closed = True
        while self._running:
            self._engine.cancel(self._running.popitem()[0])
        self._updates.clear()
        if self._turn and not (self._commit or self._has_partial_reply()):  # a commit does that when it is over
            self._turn.release()

    def _has_partial_reply(self) -> bool:
        if self._commit or not self._keeps_partial:
            return False
        reply = self.replies[0]
        return bool(reply.text or reply.reasoning or reply.tool_calls)

    async def _leave(self) -> None:
        self.close()
        if not (self._turn and self._has_partial_reply()):
            return
        try:
            await self._commit_turn(self._turn)
        except (RequestError, EngineError) as error:  # whoever asked has left, or is being told of an earlier error
            logger.info("An interrupted reply was not kept: %s", error)
        finally:
            self._keeps_partial = False
            self.close()

    async def _start(self, waiter: Waiter) -> None:
        self._waiter = waiter
        try:
            if self._turn:
                self._turn.claim()
            if self.engine_requests:
                await waiter.run(partial(self._submit, self.replies, self.engine_requests))
        except BaseException:
            self.close()
            raise
        if self._closed or not self.engine_requests:
            waiter.wake()

    def _submit(self, replies: Sequence[Reply], requests: Sequence[EngineRequest]) -> None:
        thread_offload.charge(_prompt_size(requests) + len(requests) * SEQUENCE_COST)
        labelled = [
            replace(request, merge_updates=not reply.stops_itself, owner=self._owner, call=self._call)
            for reply, request in zip(replies, requests, strict=True)
        ]
        if limit := self._engine.shape.context_length:
            labelled = [within_context(request, limit) for request in labelled]
        request_ids = self._engine.submit_all(labelled, self._deliver)
        self._running.update(zip(request_ids, zip(replies, requests, strict=True), strict=True))
        if self._closed:  # by another thread, meanwhile
            self.close()

    def _deliver(self, update: Update) -> None:
        """Take an update from the engine, on any thread."""
        self._updates.append(update)
        if self._wakes_for_each_token or update.finish_reason or update.error:
            self._waiter.wake()

    async def _apply_updates(self) -> list[Reply]:
        changed: dict[Reply, None] = {}
        while self._updates:
            update = self._updates.popleft()
            if update.request_id not in self._running:
                continue  # sent before the engine heard that the reply had stopped itself
            reply, request = self._running[update.request_id]
            if update.error:
                await self._recover(update, reply, request)
                continue
            changed[reply] = None
            if reply.add(update):
                del self._running[update.request_id]
                if not update.finish_reason:
                    self._engine.cancel(update.request_id)
                if reply.follow_up:
                    await self._waiter.run(partial(self._follow_up, reply, request))
        return list(changed)

    async def _recover(self, update: Update, reply: Reply, request: EngineRequest) -> None:
        """Send a turn again with its whole history, if its state has left the cache. Raise any other error."""
        assert update.error
        turn = self._turn
        if not (isinstance(update.error, StateMissing) and turn and request.offset):
            raise update.error
        del self._running[update.request_id]
        await self._waiter.run(lambda: self._submit([reply], [turn.with_history(request)]))
        reply.prompt_tokens = turn.prompt_tokens

    def _follow_up(self, reply: Reply, request: EngineRequest) -> None:
        """Submit a reply's next request. It resumes from the states that `request` has saved, and keeps its seed."""
        assert reply.follow_up
        following = replace(
            request,
            prompt=array("I", request.prompt) + array("I", reply.follow_up.token_ids),
            sampling=replace(reply.follow_up.sampling, seed=request.sampling.seed),
            resume=tuple({*request.resume, *request.save}),
            save=(),
            score_last=reply.follow_up.score_last,
        )
        limit = self._engine.shape.context_length
        if limit and prompt_length(following) >= limit:
            reply.follow_up, reply.finish_reason = None, "length"
        else:
            self._submit([reply], [following])

    async def _commit_turn(self, turn: PendingTurn) -> None:
        def begin() -> None:
            self._commit = turn.commit(self.replies[0])

        await self._waiter.run(begin)
        if self._commit:
            wake = self._waiter.wake
            self._commit.add_done_callback(lambda _: wake())
            while not self._commit.done():
                await self._waiter.wait()
            self._commit.result()

    def _take_interruption(self) -> Exception:
        # Kept here, it would make a cycle with its traceback, and the replies would wait for a full collection.
        error, self._interruption = self._interruption, None
        return error or EngineError("the generation was cancelled")


def _prompt_size(requests: Sequence[EngineRequest]) -> int:
    """Count the tokens that the requests hold. The choices of a prompt share it."""
    prompts = {id(request.prompt): len(request.prompt) for request in requests}
    return sum(prompts.values()) + sum(len(request.continuation) for request in requests)
