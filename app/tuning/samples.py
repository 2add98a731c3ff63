"""From examples to the tokens that the model reads and predicts.

In the history of a later turn, serving leaves out a reply's thought. So the tokens before one reply are not a prefix of
those before the next, and each reply is a sample of its own. No sample starts with token 0, because serving reads none
after a tuned state.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from rwkv7.chat.messages import Message, split_system
from rwkv7.chat.template import END_OF_TURN, END_THINK, Template, clean, encode_chat
from rwkv7.chat.tools import TAGGED
from rwkv7.errors import RequestError
from rwkv7.model.training.objective import Sample
from rwkv7.tuning.examples import Example
from rwkv7.weights.tokenizer import END_OF_TEXT, Tokenizer


def to_samples(
    examples: Sequence[Example], template: Template, tokenizer: Tokenizer, longest: int
) -> list[list[Sample]]:
    """Return the samples, grouped by example. Past `longest` tokens, a text is split and a conversation refused."""
    groups, too_long = [], []
    for example in examples:
        if example.text:
            tokens = [*tokenizer.encode(example.text), END_OF_TEXT]
            groups.append([Sample(tokens[at : at + longest + 1], 1) for at in range(0, len(tokens) - 1, longest)])
            continue
        groups.append(list(_replies(example, template, tokenizer)))
        length = max(len(sample.tokens) for sample in groups[-1]) - 1
        if length > longest:
            too_long.append((length, example.place))
    if too_long:
        length, place = max(too_long)
        raise RequestError(
            f"{place}: has {length:,} tokens, but a step reads at most {longest:,}. Give --batch-tokens {length}, "
            f"or shorten the conversations that are too long: {len(too_long):,} in all."
        )
    return groups


def _replies(example: Example, template: Template, tokenizer: Tokenizer) -> Iterator[Sample]:
    encode = partial(encode_chat, tokenizer)
    messages = example.messages
    system, rest = split_system(messages)
    history, read = encode(template.head(system or "", example.tools)), len(messages) - len(rest)
    for index in sorted(example.taught):
        history += [token for turn in template.turns(messages[read:index]) for token in encode(turn)]
        read = index
        if messages[index].reasoning and not template.new_thought:
            raise RequestError(
                f"{example.place}: has a thought, which the {template.name} template has no place for. "
                "Remove it, or use a G1 model."
            )
        opening, reply = _opening_and_reply(messages[index], template)
        prompt = history + encode(opening)
        yield Sample(prompt + encode(reply + END_OF_TURN), len(prompt))


def _opening_and_reply(message: Message, template: Template) -> tuple[str, str]:
    """Return what serving ends its prompt with, and what the model should write after that."""
    text = clean(message)
    if not template.new_thought:
        return template.new_reply.text, f" {text}"
    text = ("\n" if text.startswith(TAGGED.opening) else " ") + text
    if message.reasoning:
        return template.new_thought.text, f">\n{message.reasoning}\n{END_THINK}>{text}"
    return template.new_reply.text, f">{text}"
