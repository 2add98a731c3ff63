"""Keeping requests within the context length, for a model that has one."""

from dataclasses import replace

from rwkv7.engine.messages import EngineRequest
from rwkv7.errors import PromptTooLong


def prompt_length(request: EngineRequest) -> int:
    """Count the tokens before the reply, with the history that is not sent."""
    return request.offset + len(request.prompt) + len(request.continuation)


def within_context(request: EngineRequest, limit: int) -> EngineRequest:
    """Refuse a longer prompt, and have the reply end at the limit. A prompt that fills it still predicts one token."""
    length = prompt_length(request)
    if length > limit:
        raise PromptTooLong.of(length, limit)
    room = max(limit - length, 1)
    if request.sampling.max_tokens <= room:
        return request
    return replace(request, sampling=replace(request.sampling, max_tokens=room))
