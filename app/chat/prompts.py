"""Raw prompts: text or token ids, one or several."""

from collections.abc import Sequence
from numbers import Integral

from rwkv7.engine.errors import RequestError

Prompt = str | Sequence[int]


def is_batch(prompts: object) -> bool:
    """Whether this is a list of prompts, as against one. An empty list counts as a list of prompts."""
    return isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], Integral))


def parse_prompts(prompts: object) -> list[Prompt]:
    """Check one prompt or a list of them. The engine checks the range of token ids."""
    if isinstance(prompts, list | tuple) and is_batch(prompts):
        return [_parse_prompt(prompt) for prompt in prompts]
    return [_parse_prompt(prompts)]


def _parse_prompt(prompt: object) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Sequence) and not isinstance(prompt, bytes):
        kinds = set(map(type, prompt))
        if bool not in kinds and all(issubclass(kind, Integral) for kind in kinds):
            return list(prompt if kinds == {int} else map(int, prompt))
    raise RequestError("prompt must be a string, a list of token ids, or a list of those", "prompt")
