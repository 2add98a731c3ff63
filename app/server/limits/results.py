"""Estimating the memory that a generation's results take, at their peak while they are written as JSON."""

from rwkv7.engine.messages import EngineRequest
from rwkv7.service.generation import Generation

# Bytes. Those of scores were measured with tracemalloc.
_TOKEN = 100
_UPDATE = 200
_SCORE, _ALTERNATIVE = 780, 640  # of a generated token
_PROMPT_SCORE, _PROMPT_ALTERNATIVE = 730, 300
_ECHOED_CHARACTER = 8
# Many clients send a huge max_tokens for "no limit", and then get a reply of the usual length.
_USUAL_REPLY_TOKENS = 4096


def expected_bytes(generation: Generation, echo_size: int) -> int:
    """Estimate what is known or likely before a generation starts: its echoed prompts, and its log-probabilities."""
    size = echo_size * _ECHOED_CHARACTER
    for request in generation.engine_requests:
        sampling = request.sampling
        size += _prompt_bytes(request)
        if sampling.logprobs is not None:
            tokens = sampling.max_tokens if sampling.ignore_eos else min(sampling.max_tokens, _USUAL_REPLY_TOKENS)
            size += tokens * _token_bytes(request)
    return size


def present_bytes(generation: Generation, echo_size: int) -> int:
    """Estimate what a generation would take if it ended here."""
    size = echo_size * _ECHOED_CHARACTER
    for reply, request in zip(generation.replies, generation.engine_requests, strict=False):  # a retry has no request
        size += _prompt_bytes(request) + len(reply.token_ids) * _token_bytes(request)
    if generation.pending_updates:
        size += generation.pending_updates * (_UPDATE + _token_bytes(generation.engine_requests[0]))
    return size


def _token_bytes(request: EngineRequest) -> int:
    alternatives = request.sampling.logprobs
    return _TOKEN if alternatives is None else _SCORE + alternatives * _ALTERNATIVE


def _prompt_bytes(request: EngineRequest) -> int:
    if not (request.score_prompt or request.score_last):
        return len(request.continuation) * _PROMPT_SCORE
    return len(request.prompt) * (_PROMPT_SCORE + (request.sampling.logprobs or 0) * _PROMPT_ALTERNATIVE)
