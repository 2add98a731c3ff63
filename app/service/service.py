"""What the Python API, the command line and the server have in common: requests in, jobs out."""

import contextlib
import dataclasses
import logging
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from rwkv7.chat.messages import Message, parse_messages, split_prefix, split_system
from rwkv7.chat.options import ReplyOptions
from rwkv7.chat.plan import plan_reply, raw_sampling
from rwkv7.chat.prompts import RawPrompt
from rwkv7.chat.reply import Reply
from rwkv7.chat.template import TEMPLATES, Template, template_for
from rwkv7.chat.tools import parse_tools
from rwkv7.engine.client import Engine
from rwkv7.engine.messages import EngineRequest
from rwkv7.engine.options import EngineOptions
from rwkv7.errors import PromptTooLong, RequestError
from rwkv7.sampling_params import READ_ONLY, Sampling, SamplingParams
from rwkv7.service import resent
from rwkv7.service.generation import Answered, Job
from rwkv7.service.prefix_cache import Prefixes
from rwkv7.service.prompt import ChatDraft, Draft, RawDraft, first_setup
from rwkv7.service.request import Context, TakesTime
from rwkv7.service.turn import Desk, Writer
from rwkv7.sessions.expiry import Expiry
from rwkv7.sessions.history import HistoryEncoder
from rwkv7.sessions.idempotency import Idempotency
from rwkv7.sessions.manager import SessionManager
from rwkv7.sessions.options import SessionOptions
from rwkv7.sessions.records import Json, Session, Turn, check_turn, make_key
from rwkv7.sessions.responses import Place, Responses, ResponseWriter
from rwkv7.sessions.states import LiveStates
from rwkv7.sessions.stores import open_store
from rwkv7.weights.errors import LoadError
from rwkv7.weights.tokenizer import TooManyTokens

logger = logging.getLogger(__name__)

_IN_MEMORY = SessionOptions()
_NO_SESSION = Context()
_PLAIN = ReplyOptions()


class Service:
    """An engine with its chat template and sessions.

    Making a job tokenises, and in a session reads the store; it holds nothing until started.
    """

    def __init__(self, engine: Engine, template: Template, options: SessionOptions = _IN_MEMORY) -> None:
        self.engine = engine
        self.template = template
        self._reader = reader = HistoryEncoder(engine, template)
        states = LiveStates(options.state_folder, engine, reader)
        self.sessions = SessionManager(open_store(options), states, options.max_sessions)
        self._desk = Desk(engine, reader, self.sessions, Idempotency(self.sessions.store))
        self.responses = Responses(self._desk)
        self._prefix_cache = options.prefix_cache
        self._expiry = Expiry(self.sessions, options.ttl) if options.ttl else None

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
            options = dataclasses.replace(options, state_folder=sessions.state_folder)
        engine = Engine(options, isolated=isolated)
        chosen = TEMPLATES[template] if template else template_for(engine.origin)
        logger.info("Chat template: %s", chosen.name)
        return cls(engine, chosen, sessions)

    def close(self) -> None:
        if self._expiry:
            self._expiry.close()
        self.engine.close()
        self.sessions.close()

    def chat(
        self,
        messages: object,
        params: SamplingParams,
        context: Context = _NO_SESSION,
        options: ReplyOptions = _PLAIN,
        *,
        n: int = 1,
    ) -> Job:
        """`n` replies to messages in OpenAI's form."""
        parsed = parse_messages(messages)
        if context.session_id is None:
            return self._job([self._chat_draft(parsed, params, options, context)], context, n)
        if all(message.role == "system" for message in parsed):
            raise RequestError("a turn of a session needs a user or assistant message", "messages")

        def draft_for(session: Session | None) -> Draft:
            system, rest = split_system(parsed)
            if session and resent.may_resend_messages(session, rest):
                rest = resent.new_messages(self.template, self._kept_turns(session, context), rest)
            head = [] if system is None else [Message("system", system)]
            return self._chat_draft([*head, *rest], params, options, context, session.setup.tools if session else ())

        return self._turn(draft_for, context, n)

    def complete(
        self,
        prompts: Sequence[RawPrompt],
        params: SamplingParams,
        context: Context = _NO_SESSION,
        *,
        n: int = 1,
        suffix: str = "",
        response_format: object = None,
        logprobs: int | None = None,
        score_prompt: bool = False,
    ) -> Job:
        """`n` continuations of the first prompt, then `n` of the second, and so on."""
        if context.session_id is not None and len(prompts) != 1:
            raise RequestError("a turn of a session takes exactly one prompt", "prompt")
        if suffix:
            prompts = [self._reader.template.fill_in_middle(prompt, suffix) for prompt in prompts]
        sampling = raw_sampling(params, response_format, logprobs)
        if context.session_id is None:
            return self._job(self._raw_drafts(prompts, sampling, context, score_prompt), context, n)

        def draft_for(session: Session | None) -> Draft:
            prompt = prompts[0]
            if not isinstance(prompt, str):
                self._reader.check(prompt)
            if session and not score_prompt and resent.may_resend_text(self.engine.tokenizer, session, prompt):
                prompt = resent.new_text(self._kept_turns(session, context), prompt)
            return self._raw_drafts([prompt], sampling, context, score_prompt)[0]

        return self._turn(draft_for, context, n)

    def append(self, context: Context, messages: object = None, text: object = None, *, tools: object = None) -> Job:
        """Read one or the other into a session, as a turn without a reply."""
        draft: Draft
        if (messages is None) == (text is None):
            raise RequestError("give either messages or text", "messages")
        if messages is not None:
            system, rest = split_system(parse_messages(messages))
            new_tools = None if tools is None else parse_tools(tools)
            with _token_limit(context) as limit:
                draft = ChatDraft(self._reader, system, new_tools, rest, limit=limit)
        elif tools is not None:
            raise RequestError("tools go with messages, not with text", "tools")
        elif isinstance(text, str):
            draft = self._raw_drafts([text], READ_ONLY, context)[0]
        else:
            raise RequestError("text must be a string", "text")
        return self._turn(lambda session: draft, context)

    def respond(
        self, messages: Sequence[Message], params: SamplingParams, context: Context, options: ReplyOptions, place: Place
    ) -> Job:
        """A reply that follows a stored response, or is to become one, or both, or neither."""
        draft = self._chat_draft(messages, params, options, context)
        if not (place.source or place.note):
            return self._job([draft], context, 1)
        writer = ResponseWriter(self._desk, place, draft, context)
        request = writer.request()
        if not place.source:  # most clients of that API resend their history, and store every response all the same
            (alone,) = self._requests(draft, context, 1)
            request = dataclasses.replace(alone, resume=alone.resume + request.resume, save=alone.save + request.save)
        return Job(self.engine, context.owner, [request], [draft.reply(0, writer.prompt_tokens)], writer)

    def _chat_draft(
        self,
        messages: Sequence[Message],
        params: SamplingParams,
        options: ReplyOptions,
        context: Context,
        kept_tools: Sequence[Json] = (),
    ) -> ChatDraft:
        tools = parse_tools(kept_tools if options.tools is None else options.tools)
        system, messages = split_system(messages)
        messages, prefix = split_prefix(messages)
        plan = plan_reply(self._reader.template, options, tools, params, prefix)
        with _token_limit(context) as limit:
            return ChatDraft(self._reader, system, None if options.tools is None else tools, messages, plan, limit)

    def _raw_drafts(
        self, prompts: Sequence[RawPrompt], sampling: Sampling, context: Context, score_prompt: bool = False
    ) -> list[RawDraft]:
        drafts, used = [], 0
        for prompt in prompts:
            with _token_limit(context, used) as limit:
                drafts.append(RawDraft(self._reader, prompt, sampling, score_prompt=score_prompt, limit=limit))
            used += len(drafts[-1].token_ids)
        return drafts

    def _job(self, drafts: Sequence[Draft], context: Context, n: int) -> Job:
        if context.session_turn is not None:
            raise RequestError("session_turn needs a session_id", "session_turn")
        requests: list[EngineRequest] = []
        replies: list[Reply] = []
        for draft in drafts:
            for request in self._requests(draft, context, n):
                requests.append(request)
                replies.append(draft.reply(len(replies), len(request.prompt)))
        return Job(self.engine, context.owner, requests, replies)

    def _requests(self, draft: Draft, context: Context, n: int) -> list[EngineRequest]:
        """Those of one prompt outside a session."""
        state = context.state or ""
        starting_name = self._reader.starting_name(state)
        opening = self._reader.opening(draft.shown(draft.setup(first_setup(draft, context))))
        prompt = array("I", opening) + draft.token_ids
        samplings = [_for_choice(draft.sampling, choice) for choice in range(n)]
        if draft.score_prompt:  # which reads every token, so it has no use for cached states
            return [EngineRequest(prompt, sampling, initial=state or None, score_prompt=True) for sampling in samplings]
        prefixes = Prefixes(context.owner, starting_name, prompt, [len(opening) + at for at in draft.boundaries])
        return prefixes.requests(
            samplings, state or None, cached=self._prefix_cache, has_follow_ups=draft.has_follow_ups
        )

    def _kept_turns(self, session: Session, context: Context) -> Sequence[Turn]:
        if context.at_once:
            raise TakesTime
        turn = context.session_turn
        return self.sessions.turns(
            session, 0, session.turns if turn is None else check_turn(session.turns, turn, "session_turn")
        )

    def _turn(self, draft_for: Callable[[Session | None], Draft], context: Context, n: int = 1) -> Job:
        """`draft_for` takes the session, if it exists."""
        if n != 1:
            raise RequestError("n must be 1 in a session: fork it instead", "n")
        key, attempt, retries = make_key(context.owner, context.session_id), context.attempt, self._desk.retries
        if context.at_once and not self.sessions.store.is_at_hand:
            raise TakesTime
        if attempt:
            retries.arrive(key, attempt)
        session = self.sessions.store.load(key)
        if context.at_once and session and (session.setup.tools or (attempt and attempt.may_repeat(session))):
            raise TakesTime
        if session and attempt and (reply := retries.earlier_reply(session, attempt)):
            return Answered(self.engine, reply)
        if not session:
            self.sessions.check_room(key.owner)
        draft = draft_for(session)
        writer = Writer(self._desk, session or Session(key, first_setup(draft, context)), draft, context)
        request = writer.request()
        return Job(self.engine, context.owner, [request], [draft.reply(0, writer.prompt_tokens)], writer)


@contextlib.contextmanager
def _token_limit(context: Context, used: int = 0) -> Iterator[int | None]:
    """Yield the most tokens that a prompt may have after `used` in the request's others, and refuse one with more."""
    prompt_limit, request_limit = context.max_prompt_tokens, context.max_request_tokens
    limit = prompt_limit or None
    message = f"the prompt has more tokens than the limit of {prompt_limit}"
    if request_limit is not None and (limit is None or request_limit - used < limit):
        limit = request_limit - used
        message = f"the request has more tokens, in all of its prompts, than the limit of {request_limit}"
    try:
        yield limit
    except TooManyTokens:
        raise PromptTooLong(message) from None


def _for_choice(sampling: Sampling, choice: int) -> Sampling:
    """With one seed for all, the choices of a prompt would be the same."""
    if sampling.seed is None or choice == 0:
        return sampling
    return dataclasses.replace(sampling, seed=(sampling.seed + choice) % 2**64)
