"""The one value that every front end builds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rwkv7.chat.messages import Message, parse_messages
from rwkv7.chat.options import ReplyOptions
from rwkv7.chat.raw_prompts import RawPrompt
from rwkv7.errors import RequestError
from rwkv7.sampling_params import SamplingParams
from rwkv7.sessions.idempotency import Attempt
from rwkv7.sessions.records import LOCAL
from rwkv7.sessions.responses import NewResponse

SEQUENCE_COST = (
    64  # for `thread_offload.charge`: making or submitting one takes as long as tokenising this many characters
)

_DEFAULT_PARAMS = SamplingParams()


@dataclass(frozen=True, kw_only=True)
class GenerationRequest(ReplyOptions):
    """What to read, how to reply, and what it continues. The defaults are those of a local call without a session.

    Attributes:
        messages: A conversation to reply to. Without one, `prompts` are continued as raw text.
        suffix: Raw text after a gap that the model is to fill.
        n: Replies for each prompt.
        score_prompt: Report the log-probabilities of a raw prompt's own tokens too.
        append: Only read the messages or the prompt into the session, as a turn without a reply.
        stream: The caller shows tokens as they come. Otherwise an event loop is woken only when a reply ends.
        owner: Whose sessions, cached prefixes and share of the slots it uses.
        session_turn: Continue from this many of the session's first turns, and replace the later ones.
        keep_alternatives: Keep the turns that `session_turn` replaces, as an alternative that can be selected again.
        keep_partial: If the reply is interrupted after it has begun, commit the turn with what there is of it.
        response: Its place among the stored responses, for the Responses API.
        attempt: For a client that may send the request again.
        state: The name of a tuned state to start from, or "" for none. None keeps a session's.
        add_special_tokens: Read a token 0 first. In a session the first turn decides.
        max_prompt_tokens: Refuse a longer prompt as soon as that is known.
        max_request_tokens: Likewise for the tokens of all its prompts together.
    """

    messages: Sequence[Message] | None = None
    prompts: Sequence[RawPrompt] = ()
    suffix: str = ""

    params: SamplingParams = _DEFAULT_PARAMS
    n: int = 1
    score_prompt: bool = False
    append: bool = False
    stream: bool = False

    owner: str = LOCAL
    session_id: str | None = None
    session_turn: int | None = None
    keep_alternatives: bool = False
    keep_partial: bool = False
    response: NewResponse | None = None
    attempt: Attempt | None = None
    state: str | None = None
    add_special_tokens: bool = True

    max_prompt_tokens: int | None = None
    max_request_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.session_id is None and (self.keep_alternatives or self.keep_partial):
            name = "keep_alternatives" if self.keep_alternatives else "keep_partial"
            raise RequestError(f"{name} needs a session_id", name)


def append_request(messages: object, text: object, **fields: Any) -> GenerationRequest:
    """Make the request that reads messages in OpenAI's form, or else raw text, into a session."""
    if (messages is None) == (text is None):
        raise RequestError("give either messages or text", "messages")
    if messages is not None:
        return GenerationRequest(messages=parse_messages(messages), append=True, **fields)
    if not isinstance(text, str):
        raise RequestError("text must be a string", "text")
    return GenerationRequest(prompts=[text], append=True, **fields)
