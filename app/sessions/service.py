"""What the Python API, the command line and the server have in common: requests in, jobs out."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Self

from rwkv7.chat.messages import parse_messages
from rwkv7.chat.prompts import Prompt
from rwkv7.chat.reply import Reply
from rwkv7.chat.template import CHAT_SAMPLING, TEMPLATES, Template, template_for
from rwkv7.engine.engine import Engine
from rwkv7.engine.errors import RequestError
from rwkv7.engine.messages import Request
from rwkv7.engine.options import EngineOptions
from rwkv7.engine.params import Sampling, SamplingParams
from rwkv7.sessions.catalog import Catalog
from rwkv7.sessions.context import Context
from rwkv7.sessions.drafts import ChatDraft, Draft, RawDraft, first_setup
from rwkv7.sessions.expiry import Expiry
from rwkv7.sessions.job import Answered, Job
from rwkv7.sessions.log import Session, make_key
from rwkv7.sessions.options import SessionOptions
from rwkv7.sessions.prefixes import Prefixes
from rwkv7.sessions.reader import Reader
from rwkv7.sessions.retries import Retries
from rwkv7.sessions.sqlite_store import SQLiteStore
from rwkv7.sessions.states import READ_ONLY, LiveStates
from rwkv7.sessions.writer import Desk, Writer
from rwkv7.weights.errors import LoadError

logger = logging.getLogger(__name__)

_IN_MEMORY = SessionOptions()
_NO_SESSION = Context()


class Service:
    """An engine with its chat template and sessions.

    Making a job tokenises, and in a session reads the store; it holds nothing until started.
    """

    def __init__(self, engine: Engine, template: Template, options: SessionOptions = _IN_MEMORY) -> None:
        self.engine = engine
        self._reader = reader = Reader(engine, template)
        self.catalog = Catalog(SQLiteStore(options.log_file), LiveStates(options.state_folder, engine, reader))
        self._desk = Desk(engine, reader, self.catalog, Retries(self.catalog.store))
        self._prefix_cache = options.prefix_cache
        self._expiry = Expiry(self.catalog, options.ttl) if options.ttl else None

    @classmethod
    def load(
        cls,
        options: EngineOptions,
        template: str | None,
        sessions: SessionOptions = _IN_MEMORY,
        *,
        isolated: bool = False,
    ) -> Self:
        if template is not None and template not in TEMPLATES:
            raise LoadError(f"Unknown template {template!r}: use {' or '.join(TEMPLATES)}.")
        if sessions.state_folder:
            options = dataclasses.replace(options, state_folder=str(sessions.state_folder))
        engine = Engine(options, isolated=isolated)
        chosen = TEMPLATES[template] if template else template_for(engine.origin)
        logger.info("Chat template: %s", chosen.name)
        return cls(engine, chosen, sessions)

    def close(self) -> None:
        if self._expiry:
            self._expiry.close()
        self.engine.close()
        self.catalog.close()

    def chat(self, messages: object, params: SamplingParams, context: Context = _NO_SESSION, *, n: int = 1) -> Job:
        """`n` replies to messages in OpenAI's form."""
        parsed = parse_messages(messages)
        if context.session_id is not None and all(message.role == "system" for message in parsed):
            raise RequestError("a turn of a session needs a user or assistant message", "messages")
        return self._job([ChatDraft(self._reader, parsed)], params.over(CHAT_SAMPLING), context, n)

    def complete(
        self, prompts: Sequence[Prompt], params: SamplingParams, context: Context = _NO_SESSION, *, n: int = 1
    ) -> Job:
        """`n` continuations of the first prompt, then `n` of the second, and so on."""
        if context.session_id is not None and len(prompts) != 1:
            raise RequestError("a turn of a session takes exactly one prompt", "prompt")
        return self._job([RawDraft(self._reader, prompt) for prompt in prompts], params.over(Sampling()), context, n)

    def append(self, context: Context, messages: object = None, text: object = None) -> Job:
        """Read one or the other into a session, as a turn without a reply."""
        draft: Draft
        if (messages is None) == (text is None):
            raise RequestError("give either messages or text", "messages")
        if messages is not None:
            draft = ChatDraft(self._reader, parse_messages(messages), answered=False)
        elif isinstance(text, str):
            draft = RawDraft(self._reader, text)
        else:
            raise RequestError("text must be a string", "text")
        return self._turn(draft, READ_ONLY, (), context)

    def _job(self, drafts: Sequence[Draft], sampling: Sampling, context: Context, n: int) -> Job:
        own_stops = [stop for stop in sampling.stop if drafts and drafts[0].lead.could_hold(stop)]
        if own_stops:
            sampling = dataclasses.replace(sampling, stop=tuple(s for s in sampling.stop if s not in own_stops))
        if context.session_id is not None:
            if n != 1:
                raise RequestError("n must be 1 in a session: fork it instead", "n")
            return self._turn(drafts[0], sampling, own_stops, context)
        if context.session_turn is not None:
            raise RequestError("session_turn needs a session_id", "session_turn")

        samplings = [_for_choice(sampling, choice) for choice in range(n)]
        requests: list[Request] = []
        replies: list[Reply] = []
        for draft in drafts:
            for request in self._requests(draft, samplings, context):
                requests.append(request)
                replies.append(Reply(len(replies), len(request.prompt), draft.lead, own_stops))
        return Job(self.engine, requests, replies)

    def _requests(self, draft: Draft, samplings: Sequence[Sampling], context: Context) -> list[Request]:
        """Those of one prompt outside a session."""
        state = context.state or ""
        starting_name = self._reader.starting_name(state)
        opening = self._reader.opening(draft.setup(first_setup(draft, context)))
        boundaries = [len(opening) + boundary for boundary in draft.boundaries]
        prefixes = Prefixes(context.owner, starting_name, opening + draft.token_ids, boundaries)
        return prefixes.requests(samplings, state or None, cached=self._prefix_cache)

    def _turn(self, draft: Draft, sampling: Sampling, own_stops: Sequence[str], context: Context) -> Job:
        key, attempt, retries = make_key(context.owner, context.session_id), context.attempt, self._desk.retries
        if attempt:
            retries.arrive(key, attempt)
        session = self.catalog.store.load(key)
        if session and attempt and (reply := retries.earlier_reply(session, attempt)):
            return Answered(self.engine, reply)
        writer = Writer(self._desk, session or Session(key, first_setup(draft, context)), draft, context)
        request = writer.request(sampling)
        return Job(self.engine, [request], [Reply(0, writer.prompt_tokens, draft.lead, own_stops)], writer)


def _for_choice(sampling: Sampling, choice: int) -> Sampling:
    """With one seed for all, the choices of a prompt would be the same."""
    if sampling.seed is None or choice == 0:
        return sampling
    return dataclasses.replace(sampling, seed=(sampling.seed + choice) % 2**64)
