"""Recognising a session's own transcript at the start of a request, for clients that send all of it every time."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import replace

from rwkv7.chat.messages import Message, parse_messages, split_system
from rwkv7.chat.raw_prompts import RawPrompt
from rwkv7.chat.template import Template
from rwkv7.errors import RequestError
from rwkv7.service.request import GenerationRequest
from rwkv7.sessions.history import HistoryEncoder
from rwkv7.sessions.manager import SessionManager
from rwkv7.sessions.records import Session, Turn, title_of, turns_kept

_MIN_RAW_TOKENS = 8  # a shorter text may begin a prompt by chance
_TITLE_TOKENS = 1024  # enough for any title


class HistoryDiffers(RequestError):
    """A request repeats the start of a session's transcript, and then departs from it."""

    code = "history_differs"

    def __init__(self, same_turns: int) -> None:
        super().__init__(
            f"these messages repeat the session's history, but differ from it in turn {same_turns + 1}: send "
            f"session_turn {same_turns} to replace that turn and the later ones, or use a new session_id",
            "messages",
        )


def without_transcript(
    request: GenerationRequest, session: Session, sessions: SessionManager, encoder: HistoryEncoder
) -> GenerationRequest:
    """Return the request less the session's transcript, if it begins with that.

    Raises:
        HistoryDiffers: Its messages begin like the transcript and then leave it, as after an edit. To add them would
            repeat the history, and to replace the later turns unasked would lose those.
    """
    if request.append or not _may_resend(request, session, encoder):
        return request
    turns = sessions.turns(session, 0, turns_kept(session, request.session_turn))
    if request.messages is None:
        return replace(request, prompts=[_new_text(turns, request.prompts[0])])
    _, dialogue = split_system(request.messages)
    system = request.messages[: len(request.messages) - len(dialogue)]
    return replace(request, messages=[*system, *_new_messages(encoder.template, turns, dialogue)])


def _may_resend(request: GenerationRequest, session: Session, encoder: HistoryEncoder) -> bool:
    """Compare the request's start with the session's title. That spares nearly every other turn a look at the log."""
    if request.messages is not None:
        _, dialogue = split_system(request.messages)
        if session.setup.kind != "chat" or len(dialogue) < 2 or dialogue[0].role == "tool":
            return False
        start = next((message.content for message in dialogue if message.role == "user"), "")
    else:
        is_long = session.setup.kind == "raw" and session.mark and session.mark.tokens > _MIN_RAW_TOKENS
        if not is_long or request.score_prompt or request.suffix:
            return False
        prompt = request.prompts[0]
        start = prompt if isinstance(prompt, str) else encoder.tokenizer.decode(encoder.checked(prompt[:_TITLE_TOKENS]))
    return title_of(Turn(text=start)).startswith(session.title)


def _new_messages(template: Template, turns: Sequence[Turn], messages: Sequence[Message]) -> Sequence[Message]:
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


def _new_text(turns: Sequence[Turn], prompt: RawPrompt) -> RawPrompt:
    if isinstance(prompt, str):
        return prompt.removeprefix("".join(turn.text for turn in turns))
    stored = [token for turn in turns for token in turn.token_ids]
    return prompt[len(stored) :] if list(prompt[: len(stored)]) == stored else prompt


def _as_read(template: Template, message: Message) -> object:
    """Return what the model reads of a message. Clients drop thoughts, and respell a call's id and spacing."""
    calls = []
    for call in message.tool_calls:
        arguments: object = call.arguments
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(call.arguments)
        calls.append((call.name, arguments))
    return message.role, template.turns([message._replace(tool_calls=(), tool_call_id="")]), calls
