"""One reply, put together from the engine's updates."""

from collections.abc import Sequence

from rwkv7.chat.template import Lead
from rwkv7.engine.messages import FinishReason, Update
from rwkv7.engine.text import TextStream


class Reply:
    """`token_ids` holds every generated token. `text` leaves out the lead and whatever stopped the reply.

    The engine matches stop strings, except for `own_stops`: those, such as a newline, that it would find in the lead.
    """

    def __init__(self, index: int, prompt_tokens: int, lead: Lead, own_stops: Sequence[str] = ()) -> None:
        self.index = index
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = 0
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._literal = lead.literal
        self._blanks = lead.blanks
        self._stopper = TextStream(own_stops) if own_stops else None
        self._taken: list[str] = []
        self._fresh = ""
        self._tokens_taken = 0

    @property
    def text(self) -> str:
        return "".join(self._taken) + self._fresh

    @property
    def stops_itself(self) -> bool:
        return self._stopper is not None

    def add(self, update: Update) -> None:
        self.finish_reason = update.finish_reason
        self.cached_tokens = update.cached_tokens
        if update.token is not None:
            self.token_ids.append(update.token)
        text = update.text
        if self._literal or self._blanks:
            text = self._skip_lead(text)
        if self._stopper:
            text = self._stopper.add(text.encode(), last=update.finish_reason is not None)
            if self._stopper.stopped:
                self.finish_reason = "stop"
        self._fresh += text

    def take_text(self) -> str:
        """The text added since the last call."""
        text, self._fresh = self._fresh, ""
        self._taken.append(text)
        return text

    def take_tokens(self) -> list[int]:
        """The tokens added since the last call."""
        start, self._tokens_taken = self._tokens_taken, len(self.token_ids)
        return self.token_ids[start:]

    def _skip_lead(self, text: str) -> str:
        while text and self._literal:
            if text[0] == self._literal[0]:
                text, self._literal = text[1:], self._literal[1:]
            else:
                self._literal = ""
        if text := text.lstrip(self._blanks):
            self._blanks = ""
        return text
