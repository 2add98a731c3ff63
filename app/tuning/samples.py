"""From examples to the tokens that the model reads and predicts.

Serving renders a finished reply without the thought, real or empty, that it followed. So a reply is written after one
prompt and read again after another, and each needs a sample of its own. A tuned state reads no token 0 first.
"""

import logging
from collections.abc import Iterator, Sequence

from rwkv7.chat.messages import Message, split_system
from rwkv7.chat.template import END_OF_TURN, END_THINK, THINK, Template, clean
from rwkv7.chat.tools import TAGGED
from rwkv7.engine.errors import RequestError
from rwkv7.engine.messages import END_OF_TEXT
from rwkv7.model.training.objective import Sample
from rwkv7.tuning.examples import Example
from rwkv7.weights.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def to_samples(
    examples: Sequence[Example], template: Template, tokenizer: Tokenizer, longest: int
) -> list[list[Sample]]:
    """Those of each example that has any. A sample reads at most `longest` tokens."""
    groups, cut = [], []
    for example in examples:
        if example.text:
            tokens = [*tokenizer.encode(example.text), END_OF_TEXT]
            groups.append([Sample(tokens[at : at + longest + 1], 1) for at in range(0, len(tokens) - 1, longest)])
            continue
        whole = list(_replies(example, template, tokenizer))
        groups.append([Sample(tokens[: longest + 1], given) for tokens, given in whole if given <= longest])
        if any(len(sample.tokens) > longest + 1 for sample in whole):
            cut.append(example.place)
    if not any(groups):
        raise RequestError(f"No reply begins within {longest:,} tokens. Raise --batch-tokens.")
    if cut:
        advice = "Raise --batch-tokens to learn from all of them"
        log.warning("Conversations cut off at %d tokens: %d, first %s. %s.", longest, len(cut), cut[0], advice)
    return [group for group in groups if group]


def _replies(example: Example, template: Template, tokenizer: Tokenizer) -> Iterator[Sample]:
    def encode(text: str) -> list[int]:
        return [token for token in tokenizer.encode(text) if token != END_OF_TEXT]  # as `Reader.encode`

    messages = example.messages
    system, rest = split_system(messages)
    history, read = encode(template.head(system or "", example.tools)), len(messages) - len(rest)
    for index in sorted(example.taught):
        history += [token for turn in template.turns(messages[read:index]) for token in encode(turn)]
        read = index
        cue, reply = _cue_and_reply(messages[index], template)
        prompt = history + encode(cue)
        yield Sample(prompt + encode(reply + END_OF_TURN), len(prompt))


def _cue_and_reply(message: Message, template: Template) -> tuple[str, str]:
    """What serving ends its prompt with, and what the model should write after that."""
    text, cue = clean(message), template.new_reply
    if not template.new_thought:
        return cue.text, f" {text}"
    text = ("\n" if text.startswith(TAGGED.opening) else " ") + text
    if thought := _thought(message):
        return template.new_thought.text, f">\n{thought}\n{END_THINK}>{text}"
    return cue.text, cue.lead.literal + text


def _thought(message: Message) -> str:
    before, closed, _ = message.content.lstrip().partition(f"{END_THINK}>")
    inline = before.removeprefix(f"{THINK}>") if closed and before.startswith(f"{THINK}>") else ""
    return (message.reasoning or inline).replace("\r\n", "\n").strip()
