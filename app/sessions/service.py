"""What the Python API, the command line and the server have in common: requests in, jobs out."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Self

from rwkv7.chat.messages import parse_messages
from rwkv7.chat.prompts import Prompt
from rwkv7.chat.reply import Reply
from rwkv7.chat.template import CHAT_SAMPLING, TEMPLATES, Lead, Template, template_for
from rwkv7.engine.engine import Engine
from rwkv7.engine.errors import RequestError
from rwkv7.engine.messages import Request
from rwkv7.engine.options import EngineOptions
from rwkv7.engine.params import Sampling, SamplingParams
from rwkv7.sessions.drafts import ChatDraft, Draft, RawDraft
from rwkv7.sessions.job import Job
from rwkv7.sessions.store import Kind, MemoryStore, Session, check_session_id
from rwkv7.sessions.writer import Writer
from rwkv7.weights.errors import LoadError

logger = logging.getLogger(__name__)


class Service:
    """An engine with its chat template and sessions. Making a job only tokenises; it holds nothing until started."""

    def __init__(self, engine: Engine, template: Template) -> None:
        self.engine = engine
        self._template = template
        self._store = MemoryStore()

    @classmethod
    def load(cls, options: EngineOptions, template: str | None, *, isolated: bool = False) -> Self:
        if template is not None and template not in TEMPLATES:
            raise LoadError(f"Unknown template {template!r}: use {' or '.join(TEMPLATES)}.")
        engine = Engine(options, isolated=isolated)
        chosen = TEMPLATES[template] if template else template_for(engine.origin)
        logger.info("Chat template: %s", chosen.name)
        return cls(engine, chosen)

    def close(self) -> None:
        self.engine.close()

    def chat(
        self,
        messages: object,
        params: SamplingParams,
        *,
        session_id: str | None = None,
        n: int = 1,
        add_special_tokens: bool = True,
    ) -> Job:
        """`n` replies to messages in OpenAI's form."""
        parsed = parse_messages(messages)
        session = self._session(session_id, "chat", n)
        if session_id is not None and all(message.role == "system" for message in parsed):
            raise RequestError("a turn of a session needs a user or assistant message", "messages")
        draft = ChatDraft(self.engine.tokenizer, self._template, session, parsed, add_special_tokens)
        return self._job([draft], draft.lead, params.over(CHAT_SAMPLING), n, session_id)

    def complete(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        *,
        session_id: str | None = None,
        n: int = 1,
        add_special_tokens: bool = True,
    ) -> Job:
        """`n` continuations of the first prompt, then `n` of the second, and so on."""
        session = self._session(session_id, "raw", n)
        if session_id is not None and len(prompts) != 1:
            raise RequestError("a turn of a session takes exactly one prompt", "prompt")
        drafts = [RawDraft(self.engine.tokenizer, session, prompt, add_special_tokens) for prompt in prompts]
        return self._job(drafts, Lead(), params.over(Sampling()), n, session_id)

    def _session(self, session_id: str | None, kind: Kind, n: int) -> Session | None:
        if session_id is None:
            return None
        check_session_id(session_id)
        if n != 1:
            raise RequestError("n must be 1 in a session", "n")
        session = self._store.load(session_id)
        if session and session.kind != kind:
            message = f"session {session_id!r} is a {session.kind} session and cannot take a {kind} request"
            raise RequestError(message, "session_id")
        return session

    def _job(self, drafts: Sequence[Draft], lead: Lead, sampling: Sampling, n: int, session_id: str | None) -> Job:
        own_stops = [stop for stop in sampling.stop if lead.could_hold(stop)]
        if own_stops:
            sampling = dataclasses.replace(sampling, stop=tuple(s for s in sampling.stop if not lead.could_hold(s)))
        lengths = [len(draft.prompt) for draft in drafts for _ in range(n)]
        replies = [Reply(index, length, lead, own_stops) for index, length in enumerate(lengths)]
        if session_id is not None:
            writer = Writer(self.engine, self._store, session_id, drafts[0])
            return Job(self.engine, [writer.request(sampling)], replies, writer)
        samplings = [_for_choice(sampling, choice) for choice in range(n)]
        return Job(self.engine, [Request(draft.prompt, each) for draft in drafts for each in samplings], replies)


def _for_choice(sampling: Sampling, choice: int) -> Sampling:
    """With one seed for all, the choices of a prompt would be the same."""
    if sampling.seed is None or choice == 0:
        return sampling
    return dataclasses.replace(sampling, seed=(sampling.seed + choice) % 2**64)
