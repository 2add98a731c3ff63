"""Preparing the requests that continue no session. They resume from what earlier prompts have left."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from rwkv7 import thread_offload
from rwkv7.chat.reply import Reply
from rwkv7.engine.messages import EngineRequest
from rwkv7.sampling_params import Sampling
from rwkv7.service.prefix_cache import PrefixStates
from rwkv7.service.prompt import TokenizedPrompt, build_prompts, first_setup
from rwkv7.service.prompt_logprob_cache import LinkedReply, ScoreCache, ScoredPrompt, ScoreScope
from rwkv7.service.request import GenerationRequest
from rwkv7.sessions.history import HistoryEncoder
from rwkv7.states.names import prefix_group

Choice = tuple[Reply, EngineRequest]


class SessionlessReplies:
    """Makes the replies of one request, each with its first engine request."""

    def __init__(self, encoder: HistoryEncoder, request: GenerationRequest, *, prefix_cache: bool) -> None:
        self._encoder, self._request, self._prefix_cache = encoder, request, prefix_cache

    def choices(self, first_index: int, scores: ScoreCache, *, in_batch: bool) -> list[Choice]:
        """Return `n` choices for each prompt, numbered from `first_index`."""
        prompts = build_prompts(self._encoder, self._request)
        if self._request.score_prompt:
            return self._scored_choices(prompts, first_index, scores)
        choices: list[Choice] = []
        for prompt in prompts:
            for request in self.engine_requests(prompt, in_batch=in_batch):
                choices.append((prompt.new_reply(first_index + len(choices), len(request.prompt)), request))
        return choices

    def engine_requests(self, prompt: TokenizedPrompt, *, in_batch: bool = False) -> list[EngineRequest]:
        """Make the `n` requests of one prompt."""
        request, states = self.read(prompt)
        # A state for each conversation would slow a batch down, and push all others out of the cache.
        saves_turn = self._prefix_cache and not in_batch
        is_reread = self._request.n > 1 or (prompt.has_follow_ups and not saves_turn)
        first, others = states.attach(request, cache=self._prefix_cache, share_end=is_reread, save_turn=saves_turn)
        return [first, *self._other_choices(others)]

    def read(self, prompt: TokenizedPrompt) -> tuple[EngineRequest, PrefixStates]:
        """Return the request that reads a prompt from its start, and the states along it."""
        encoder, request, state = self._encoder, self._request, self._request.state or ""
        starting_name = encoder.starting_name(state)
        opening = encoder.opening(prompt.visible(prompt.updated(first_setup(prompt, request))))
        token_ids = array("I", opening) + prompt.token_ids
        boundaries = [len(opening) + boundary for boundary in prompt.boundaries]
        states = PrefixStates(request.owner, starting_name, token_ids, boundaries)
        return EngineRequest(token_ids, prompt.sampling, initial=encoder.initial(state)), states

    def _scored_choices(self, prompts: Sequence[TokenizedPrompt], first_index: int, scores: ScoreCache) -> list[Choice]:
        thread_offload.charge(sum(len(prompt.token_ids) for prompt in prompts))
        readings = [self.read(prompt) for prompt in prompts]
        scored = [ScoredPrompt(array("I", request.prompt)) for request, _ in readings]
        starting_name = self._encoder.starting_name(self._request.state or "")
        scope = ScoreScope(prefix_group(self._request.owner), starting_name, self._request.logprobs or 0)
        scores.link(scope, scored, to_each_other=not self._request.stream)
        remember = partial(scores.remember, scope) if self._prefix_cache else None

        choices: list[Choice] = []
        for prompt, (request, states), linked in zip(prompts, readings, scored, strict=True):
            if self._prefix_cache:
                linked.expect_other_last_tokens()
            request, _ = states.attach(request, cache=self._prefix_cache)
            request = replace(
                request,
                score_prompt=linked.source is None,
                score_last=len(linked.token_ids) - linked.known if linked.source else 0,
                resume=tuple({*request.resume, *states.at(linked.states)}),
                save=tuple({*request.save, *states.at({at for at in linked.states if at >= linked.known - 1})}),
            )
            for each in (request, *self._other_choices(request)):
                choices.append((LinkedReply(first_index + len(choices), linked, prompt.token_ids, remember), each))
        return choices

    def _other_choices(self, request: EngineRequest) -> list[EngineRequest]:
        return [replace(request, sampling=_for_choice(request.sampling, k)) for k in range(1, self._request.n)]


def _for_choice(sampling: Sampling, choice: int) -> Sampling:
    """Give each choice a seed of its own, or they would all be the same."""
    if sampling.seed is None:
        return sampling
    return replace(sampling, seed=(sampling.seed + choice) % 2**64)
