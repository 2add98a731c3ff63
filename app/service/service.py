"""A loaded model with its sessions: a `GenerationRequest` goes in, and a `Generation` comes out."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from rwkv7 import thread_offload
from rwkv7.chat.template import Template, named_template, template_for
from rwkv7.engine.client import Engine
from rwkv7.engine.initial_state import InitialState
from rwkv7.engine.messages import Readout
from rwkv7.errors import RequestError
from rwkv7.options.engine import EngineOptions
from rwkv7.options.sessions import SessionOptions
from rwkv7.sampling_params import SamplingParams
from rwkv7.service.forward_reply import ReadoutReply
from rwkv7.service.generation import Generation
from rwkv7.service.prompt import build_prompts, first_setup
from rwkv7.service.prompt_logprob_cache import ScoreCache
from rwkv7.service.request import GenerationRequest
from rwkv7.service.resent import without_transcript
from rwkv7.service.scoring import Scoring, parse_texts
from rwkv7.service.sessionless import Choice, SessionlessReplies
from rwkv7.service.tuned_states import TunedStates
from rwkv7.service.turn import PendingResponse, PendingTurn
from rwkv7.sessions.expiry import Expiry
from rwkv7.sessions.history import HistoryEncoder
from rwkv7.sessions.idempotency import Idempotency
from rwkv7.sessions.manager import SessionManager
from rwkv7.sessions.records import Session, make_key
from rwkv7.sessions.responses import NewResponse, Responses
from rwkv7.sessions.states import LiveStates
from rwkv7.sessions.stores import open_store

logger = logging.getLogger(__name__)

_IN_MEMORY = SessionOptions()
_NO_REPLY = SamplingParams(max_tokens=0)
PROMPT_COST = 64  # preparing even an empty prompt takes as long as tokenising this many characters


class Service:
    """An engine with its chat template, its sessions, its uploaded states and its stored responses."""

    def __init__(self, engine: Engine, template: Template, options: SessionOptions = _IN_MEMORY) -> None:
        self.engine = engine
        self.template = template
        store = open_store(options)
        self.tuned_states = TunedStates(engine, options)
        self._encoder = HistoryEncoder(engine, template, self.tuned_states.load)
        self._scores = ScoreCache()
        states = LiveStates(options.state_folder, engine, self._encoder, self._scores.forget)
        self.sessions = SessionManager(store, states, options.max_sessions)
        self.responses = Responses(self.sessions)
        self._idempotency = Idempotency(self.sessions.store)
        self._prefix_cache = options.prefix_cache
        self._expiry = Expiry(self.sessions, options.ttl) if options.ttl else None

    @classmethod
    def load(cls, options: EngineOptions, sessions: SessionOptions = _IN_MEMORY, *, isolated: bool = False) -> Self:
        """Start an engine: on a thread, or if `isolated` in a process of its own."""
        template = named_template(options.template)
        if sessions.state_folder:
            options = replace(options, state_folder=sessions.state_folder)
        engine = Engine(options, isolated=isolated)
        template = template or template_for(engine.origin, is_rwkv_x=engine.shape.attention_layers > 0)
        logger.info("Chat template: %s", template.name)
        return cls(engine, template, sessions)

    def close(self) -> None:
        if self._expiry:
            self._expiry.close()
        self.tuned_states.close()
        self.engine.close()
        self.sessions.close()

    def check_state(self, owner: str, state: str | None) -> None:
        """Raise unless the owner can start from this tuned state. It may block."""
        self._encoder.for_request(owner).initial(state or "")

    def prepare(self, request: GenerationRequest) -> Generation:
        """Check and tokenise a request. In an event loop, call this through `thread_offload.run`."""
        if request.response and (request.response.previous or request.response.note):
            return self._prepare_response(request, request.response)
        if request.session_id is not None:
            return self._prepare_turn(request)
        return self.prepare_batch([request])

    def prepare_batch(self, requests: Sequence[GenerationRequest]) -> Generation:
        """Make one generation of an owner's requests that name no session. Their replies follow each other."""
        encoder = self._encoder.for_request(requests[0].owner)
        choices: list[Choice] = []
        for request in requests:
            if request.session_id is not None:
                raise RequestError("a turn of a session takes exactly one prompt", "prompt")
            if request.session_turn is not None:
                raise RequestError("session_turn needs a session_id", "session_turn")
            sessionless = SessionlessReplies(encoder, request, prefix_cache=self._prefix_cache)
            choices += sessionless.choices(len(choices), self._scores, in_batch=len(requests) > 1)
        replies, engine_requests = [reply for reply, _ in choices], [each for _, each in choices]
        return Generation(self.engine, requests[0], replies, engine_requests)

    def prepare_scoring(self, request: GenerationRequest, context: object, continuations: object) -> Scoring:
        """Check and tokenise texts or lists of ids. `request` has no prompt: it says who asks, and from which state."""
        texts = parse_texts(context, continuations, self.engine.vocab_size)
        thread_offload.charge(len(texts) * PROMPT_COST)
        request = replace(request, prompts=texts, params=_NO_REPLY)
        encoder = self._encoder.for_request(request.owner)
        prompt, *others = build_prompts(encoder, request)
        reading, states = SessionlessReplies(encoder, request, prefix_cache=self._prefix_cache).read(prompt)
        if not reading.prompt:
            raise RequestError("the context has no tokens", "context")
        reading, _ = states.attach(reading, cache=self._prefix_cache)
        (end,) = states.at({len(reading.prompt)})
        return Scoring(self.engine, request, reading, end, [each.token_ids for each in others])

    def prepare_readout(
        self, request: GenerationRequest, readout: Readout, initial: InitialState | None
    ) -> tuple[Generation, ReadoutReply]:
        """Prepare to read one raw prompt, from `initial` or else from the request's state."""
        request = replace(request, params=_NO_REPLY, stream=True)
        encoder = self._encoder.for_request(request.owner)
        (prompt,) = build_prompts(encoder, request)
        reading, _ = SessionlessReplies(encoder, request, prefix_cache=False).read(prompt)
        reading = replace(reading, readout=readout, initial=initial or reading.initial)
        if initial:
            reading = replace(reading, offset=initial.position)
        reply = ReadoutReply(len(reading.prompt))
        return Generation(self.engine, request, [reply], [reading]), reply

    def _prepare_turn(self, request: GenerationRequest) -> Generation:
        _check_turn(request)
        encoder = self._encoder.for_request(request.owner)
        key = make_key(request.owner, request.session_id)
        if request.attempt:
            self._idempotency.arrive(key, request.attempt)
        session = self.sessions.store.load(key)
        if session is None:
            self.sessions.check_room(key.owner)
            (prompt,) = build_prompts(encoder, request)
            session = Session(key, first_setup(prompt, request))
        else:
            earlier = self._idempotency.earlier_reply(session, request.attempt) if request.attempt else None
            if earlier:
                return Generation(self.engine, request, [earlier], ())
            request = without_transcript(request, session, self.sessions, encoder)
            (prompt,) = build_prompts(encoder, request, session.setup.tools)
        turn = PendingTurn(self.engine, encoder, self.sessions, session, prompt, request, self._idempotency)
        engine_request = turn.engine_request()
        return Generation(self.engine, request, [prompt.new_reply(0, turn.prompt_tokens)], [engine_request], turn)

    def _prepare_response(self, request: GenerationRequest, response: NewResponse) -> Generation:
        """Prepare a reply that follows a stored response, or is to become one, or both."""
        encoder = self._encoder.for_request(request.owner)
        (prompt,) = build_prompts(encoder, request)
        chain = response.previous or Session(response.chain, first_setup(prompt, request))
        turn = PendingResponse(self.engine, encoder, self.sessions, chain, prompt, request, response)
        engine_request = turn.engine_request()
        if not response.previous:
            # Most clients of that API resend their history and store every response all the same: cache its prefixes.
            (alone,) = SessionlessReplies(encoder, request, prefix_cache=self._prefix_cache).engine_requests(prompt)
            resume, save = alone.resume + engine_request.resume, alone.save + engine_request.save
            engine_request = replace(alone, resume=resume, save=save)
        return Generation(self.engine, request, [prompt.new_reply(0, turn.prompt_tokens)], [engine_request], turn)


def _check_turn(request: GenerationRequest) -> None:
    if request.n != 1:
        raise RequestError("n must be 1 in a session: fork it instead", "n")
    if request.messages is None:
        if len(request.prompts) != 1:
            raise RequestError("a turn of a session takes exactly one prompt", "prompt")
    elif not request.append and all(message.role == "system" for message in request.messages):
        raise RequestError("a turn of a session needs a user or assistant message", "messages")
