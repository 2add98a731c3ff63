"""Log-probabilities in OpenAI's two shapes."""

import codecs
from collections.abc import Iterable, Sequence

from rwkv7.chat.reply import Score
from rwkv7.engine.messages import Logprobs
from rwkv7.weights.tokenizer import END_OF_TEXT

END_OF_TEXT_NAME = "<|rwkv_end_of_text|>"


def token_name(token: int, pieces: Sequence[bytes]) -> str:
    """Return a token's text. One that has none, or is part of a character, gets a name of its own."""
    piece = pieces[token] if token < len(pieces) else b""
    if not piece:
        return END_OF_TEXT_NAME if token == END_OF_TEXT else f"<|{token}|>"
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def chat_logprobs(scores: Iterable[Score], pieces: Sequence[bytes]) -> list[dict[str, object]]:
    """Put scores in the shape of chat and of responses: an object for each token."""

    def entry(token: int, logprob: float) -> dict[str, object]:
        data = pieces[token] if token < len(pieces) else b""
        return {"token": token_name(token, pieces), "logprob": logprob, "bytes": list(data)}

    return [
        entry(token, scored.logprob) | {"top_logprobs": [entry(*rival) for rival in scored.top]}
        for token, scored in scores
    ]


class CompletionLogprobs:
    """The shape of completions: parallel lists. One instance follows one choice, to keep count of its text."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def of(self, scores: Sequence[tuple[int, Logprobs | None]]) -> dict[str, object]:
        return {
            "tokens": [token_name(token, self._pieces) for token, _ in scores],
            "token_logprobs": [scored and scored.logprob for _, scored in scores],
            "top_logprobs": [scored and self._top(token, scored) for token, scored in scores],
            "text_offset": [self._advance(token) for token, _ in scores],
        }

    def _top(self, token: int, scored: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for rival, logprob in (*scored.top, (token, scored.logprob)):
            top.setdefault(token_name(rival, self._pieces), logprob)
        return top

    def _advance(self, token: int) -> int:
        start = self._offset
        if token < len(self._pieces):
            self._offset += len(self._decoder.decode(self._pieces[token]))
        return start
