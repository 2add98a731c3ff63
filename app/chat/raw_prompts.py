"""Raw prompts: text or token ids, one or several."""

from collections.abc import Sequence
from numbers import Integral
from operator import countOf

from rwkv7.errors import RequestError

RawPrompt = str | Sequence[int]


def is_batch(prompts: object) -> bool:
    """Whether this is a list of prompts, as against one. An empty list counts as a list of prompts."""
    return isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], Integral))


def parse_prompts(prompts: object) -> list[RawPrompt]:
    """Check one prompt or a list of them. The engine checks the range of token ids."""
    if isinstance(prompts, list | tuple) and is_batch(prompts):
        return [_parse_prompt(prompt) for prompt in prompts]
    return [_parse_prompt(prompts)]


def _parse_prompt(prompt: object) -> RawPrompt:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Sequence) and not isinstance(prompt, bytes):
        if countOf(map(type, prompt), int) == len(prompt):  # the quickest test, as this runs on the event loop
            return list(prompt)
        if all(kind is not bool and issubclass(kind, Integral) for kind in set(map(type, prompt))):
            return list(map(int, prompt))
    raise RequestError("prompt must be a string, a list of token ids, or a list of those", "prompt")
