"""Recognising a session's own transcript at the start of a request, for clients that send all of it every time."""

import contextlib
import json
from collections.abc import Sequence

from rwkv7.chat.messages import Message, parse_messages
from rwkv7.chat.prompts import RawPrompt
from rwkv7.chat.template import Template
from rwkv7.errors import RequestError
from rwkv7.sessions.records import Session, Turn, title_of
from rwkv7.weights.tokenizer import Tokenizer

_FEWEST_RAW_TOKENS = 8  # a shorter text may begin a prompt by chance
_TITLE_TOKENS = 1024  # enough for any title


class HistoryDiffers(RequestError):
    """A request repeats the start of a session's transcript, and then departs from it."""

    def __init__(self, same_turns: int) -> None:
        super().__init__(
            f"these messages repeat the session's history, but differ from it in turn {same_turns + 1}: send "
            f"session_turn {same_turns} to replace that turn and the later ones, or use a new session_id",
            "messages",
        )


def may_resend_messages(session: Session, messages: Sequence[Message]) -> bool:
    """A quick test on the session's record alone, which spares nearly every other turn a look at the log."""
    if session.setup.kind != "chat" or not session.turns or len(messages) < 2 or messages[0].role == "tool":
        return False
    question = next((message.content for message in messages if message.role == "user"), "")
    return title_of(Turn(text=question)).startswith(session.title)


def new_messages(template: Template, turns: Sequence[Turn], messages: Sequence[Message]) -> Sequence[Message]:
    """Return the messages that follow the transcript of `turns`, or all of them if they do not begin with it.

    Raises:
        HistoryDiffers: They begin like the transcript and then leave it, as after an edit. To add them would repeat
            the history, and to replace the later turns unasked would lose those.
    """
    matched = 0
    for number, turn in enumerate(turns):
        for stored in parse_messages(turn.messages) if turn.messages else ():
            # The last message is what the reply answers or continues, so it is always new.
            if matched == len(messages) - 1 or _as_read(template, stored) != _as_read(template, messages[matched]):
                if matched and any(message.role == "assistant" for message in messages[:-1]):
                    raise HistoryDiffers(number)
                return messages
            matched += 1
    return messages[matched:]


def may_resend_text(tokenizer: Tokenizer, session: Session, prompt: RawPrompt) -> bool:
    """`may_resend_messages` for a raw session."""
    if session.setup.kind != "raw" or not session.mark or session.mark.tokens <= _FEWEST_RAW_TOKENS:
        return False
    start = prompt if isinstance(prompt, str) else tokenizer.decode(prompt[:_TITLE_TOKENS])
    return title_of(Turn(text=start)).startswith(session.title)


def new_text(turns: Sequence[Turn], prompt: RawPrompt) -> RawPrompt:
    """Return what follows the text or the token ids of `turns`, or the whole prompt if it does not begin with them."""
    if isinstance(prompt, str):
        return prompt.removeprefix("".join(turn.text for turn in turns))
    stored = [token for turn in turns for token in turn.token_ids]
    return prompt[len(stored) :] if list(prompt[: len(stored)]) == stored else prompt


def _as_read(template: Template, message: Message) -> object:
    """What the model reads of a message. Clients drop thoughts, and write a call's id and spacing their own way."""
    calls = []
    for call in message.tool_calls:
        arguments: object = call.arguments
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(call.arguments)
        calls.append((call.name, arguments))
    return message.role, template.turns([message._replace(tool_calls=())]), calls
