"""A loaded model with its sessions: a `GenerationRequest` goes in, and a `Generation` comes out."""

import logging
from array import array
from dataclasses import replace
from typing import Self

from rwkv7.chat.reply import Reply
from rwkv7.chat.template import TEMPLATES, Template, template_for
from rwkv7.engine.client import Engine
from rwkv7.engine.messages import EngineRequest
from rwkv7.errors import RequestError
from rwkv7.options.engine import EngineOptions
from rwkv7.options.sessions import SessionOptions
from rwkv7.sampling_params import Sampling
from rwkv7.service.generation import Generation
from rwkv7.service.prefix_cache import PrefixStates
from rwkv7.service.prompt import Prompt, build_prompts, first_setup
from rwkv7.service.request import GenerationRequest
from rwkv7.service.resent import without_transcript
from rwkv7.service.turn import PendingResponse, PendingTurn
from rwkv7.sessions.expiry import Expiry
from rwkv7.sessions.history import HistoryEncoder
from rwkv7.sessions.idempotency import Idempotency
from rwkv7.sessions.manager import SessionManager
from rwkv7.sessions.records import Session, make_key
from rwkv7.sessions.responses import NewResponse, Responses
from rwkv7.sessions.states import LiveStates
from rwkv7.sessions.stores import open_store
from rwkv7.weights.errors import LoadError

logger = logging.getLogger(__name__)

_IN_MEMORY = SessionOptions()


class Service:
    """An engine with its chat template, its sessions and its stored responses."""

    def __init__(self, engine: Engine, template: Template, options: SessionOptions = _IN_MEMORY) -> None:
        self.engine = engine
        self.template = template
        self.encoder = HistoryEncoder(engine, template)
        states = LiveStates(options.state_folder, engine, self.encoder)
        self.sessions = SessionManager(open_store(options), states, options.max_sessions)
        self.responses = Responses(self.sessions)
        self._idempotency = Idempotency(self.sessions.store)
        self._prefix_cache = options.prefix_cache
        self._expiry = Expiry(self.sessions, options.ttl) if options.ttl else None

    @classmethod
    def load(cls, options: EngineOptions, sessions: SessionOptions = _IN_MEMORY, *, isolated: bool = False) -> Self:
        """Start an engine: on a thread, or if `isolated` in a process of its own."""
        template = options.template
        if template is not None and template not in TEMPLATES:
            raise LoadError(f"Unknown template {template!r}: use {' or '.join(TEMPLATES)}.")
        if sessions.state_folder:
            options = replace(options, state_folder=sessions.state_folder)
        engine = Engine(options, isolated=isolated)
        chosen = TEMPLATES[template] if template else template_for(engine.origin)
        logger.info("Chat template: %s", chosen.name)
        return cls(engine, chosen, sessions)

    def close(self) -> None:
        if self._expiry:
            self._expiry.close()
        self.engine.close()
        self.sessions.close()

    def prepare(self, request: GenerationRequest) -> Generation:
        """Check and tokenise a request. In an event loop, call this through `offload.run`."""
        if request.response and (request.response.previous or request.response.note):
            return self._prepare_response(request, request.response)
        if request.session_id is not None:
            return self._prepare_turn(request)
        if request.session_turn is not None:
            raise RequestError("session_turn needs a session_id", "session_turn")
        replies: list[Reply] = []
        engine_requests: list[EngineRequest] = []
        for prompt in build_prompts(self.encoder, request):
            for engine_request in self._engine_requests(prompt, request):
                replies.append(prompt.new_reply(len(replies), len(engine_request.prompt)))
                engine_requests.append(engine_request)
        return Generation(self.engine, request, replies, engine_requests)

    def _prepare_turn(self, request: GenerationRequest) -> Generation:
        _check_turn(request)
        key = make_key(request.owner, request.session_id)
        if request.attempt:
            self._idempotency.arrive(key, request.attempt)
        session = self.sessions.store.load(key)
        if session is None:
            self.sessions.check_room(key.owner)
            (prompt,) = build_prompts(self.encoder, request)
            session = Session(key, first_setup(prompt, request))
        else:
            earlier = self._idempotency.earlier_reply(session, request.attempt) if request.attempt else None
            if earlier:
                return Generation(self.engine, request, [earlier], ())
            request = without_transcript(request, session, self.sessions, self.encoder)
            (prompt,) = build_prompts(self.encoder, request, session.setup.tools)
        turn = PendingTurn(self.engine, self.encoder, self.sessions, session, prompt, request, self._idempotency)
        engine_request = turn.engine_request()
        return Generation(self.engine, request, [prompt.new_reply(0, turn.prompt_tokens)], [engine_request], turn)

    def _prepare_response(self, request: GenerationRequest, response: NewResponse) -> Generation:
        """Prepare a reply that follows a stored response, or is to become one, or both."""
        (prompt,) = build_prompts(self.encoder, request)
        chain = response.previous or Session(response.chain, first_setup(prompt, request))
        turn = PendingResponse(self.engine, self.encoder, self.sessions, chain, prompt, request, response)
        engine_request = turn.engine_request()
        if not response.previous:
            # Most clients of that API resend their history and store every response all the same: cache its prefixes.
            (alone,) = self._engine_requests(prompt, request)
            resume, save = alone.resume + engine_request.resume, alone.save + engine_request.save
            engine_request = replace(alone, resume=resume, save=save)
        return Generation(self.engine, request, [prompt.new_reply(0, turn.prompt_tokens)], [engine_request], turn)

    def _engine_requests(self, prompt: Prompt, request: GenerationRequest) -> list[EngineRequest]:
        """Make the `n` requests of one prompt outside a session."""
        starting_name = self.encoder.starting_name(request.state or "")
        opening = self.encoder.opening(prompt.visible(prompt.updated(first_setup(prompt, request))))
        token_ids = array("I", opening) + prompt.token_ids
        first = EngineRequest(token_ids, prompt.sampling, initial=request.state or None)
        if request.score_prompt:  # which reads every token, so it has no use for cached states
            first = others = replace(first, score_prompt=True)
        else:
            boundaries = [len(opening) + boundary for boundary in prompt.boundaries]
            states = PrefixStates(request.owner, starting_name, token_ids, boundaries)
            is_reread = request.n > 1 or (prompt.has_follow_ups and not self._prefix_cache)
            first, others = states.attach(first, cache=self._prefix_cache, share_end=is_reread)
        return [first] + [replace(others, sampling=_for_choice(prompt.sampling, k)) for k in range(1, request.n)]


def _check_turn(request: GenerationRequest) -> None:
    if request.n != 1:
        raise RequestError("n must be 1 in a session: fork it instead", "n")
    if request.messages is None:
        if len(request.prompts) != 1:
            raise RequestError("a turn of a session takes exactly one prompt", "prompt")
    elif not request.append and all(message.role == "system" for message in request.messages):
        raise RequestError("a turn of a session needs a user or assistant message", "messages")


def _for_choice(sampling: Sampling, choice: int) -> Sampling:
    """Give each choice a seed of its own, or they would all be the same."""
    if sampling.seed is None:
        return sampling
    return replace(sampling, seed=(sampling.seed + choice) % 2**64)
