"""The tokenizer's routes, as lm-eval expects them. `/tokenize` also shows what the model reads for a chat."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import FailFast
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from rwkv7.engine.messages import END_OF_TEXT
from rwkv7.engine.token_ids import checked_ids
from rwkv7.errors import PromptTooLong, RequestError
from rwkv7.server.calls import answer, owner_of, read_body
from rwkv7.server.errors import json_response
from rwkv7.server.limits import TooLarge
from rwkv7.server.models import Models
from rwkv7.server.protocols.choices import ChatBody
from rwkv7.server.protocols.logprobs import END_OF_TEXT_NAME
from rwkv7.server.schemas import Fields
from rwkv7.server.settings import Limits
from rwkv7.service.request import GenerationRequest
from rwkv7.service.service import Service
from rwkv7.weights.tokenizer import TooManyTokens


class TokenizeBody(Fields):
    prompt: str | None = None
    messages: Any = None
    tools: Any = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Fields):
    tokens: Annotated[list[int], FailFast()]


def add_token_routes(app: Starlette, service: Service, models: Models, limits: Limits) -> None:
    routes = _Routes(service, models, limits)
    app.add_route("/tokenize", routes.tokenize, methods=["POST"])
    app.add_route("/detokenize", routes.detokenize, methods=["POST"])
    app.add_route("/tokenizer_info", routes.info, methods=["GET"])


class _Routes:
    def __init__(self, service: Service, models: Models, limits: Limits) -> None:
        self._service = service
        self._engine = service.engine
        self._models = models
        self._limits = limits

    async def tokenize(self, request: Request) -> Response:
        data = await read_body(request, self._limits.max_body)
        return await answer(lambda: self._tokenize(data, owner_of(request)))

    async def detokenize(self, request: Request) -> Response:
        data = await read_body(request, self._limits.max_body)
        return await answer(lambda: self._detokenize(DetokenizeBody.parse(data, self._limits).tokens))

    async def info(self, request: Request) -> Response:
        names = dict.fromkeys(["eos_token", "bos_token"], END_OF_TEXT_NAME)
        return json_response({**names, "vocab_size": self._engine.vocab_size})

    def _tokenize(self, data: bytes, owner: str) -> object:
        body = TokenizeBody.parse(data, self._limits)
        if body.prompt is None and body.messages is None:
            raise RequestError("give a prompt or messages", "prompt")
        if body.prompt is not None and body.messages is not None:
            raise RequestError("messages cannot go with a prompt", "messages")
        if body.prompt is None:
            del body  # before the same data is parsed again
            tokens = list(self._chat_ids(ChatBody.parse(data, self._limits), owner))
            return {"tokens": tokens, "count": len(tokens), "text": self._engine.tokenizer.decode(tokens)}
        if body.tools:
            raise RequestError("tools go with messages, not with a prompt", "tools")
        tokens = self._text_ids(body.prompt)
        if body.add_special_tokens is not False and tokens[:1] != [END_OF_TEXT]:
            tokens.insert(0, END_OF_TEXT)
        return {"tokens": tokens, "count": len(tokens)}

    def _chat_ids(self, body: ChatBody, owner: str) -> Sequence[int]:
        """The prompt of the generation that a chat request would start, so the two cannot differ."""
        if body.session_id is not None:
            raise RequestError("session_id is not supported here: send the whole conversation", "session_id")
        base = GenerationRequest(
            owner=owner,
            state=self._models.state_for(body.model, body.state),
            add_special_tokens=body.add_special_tokens is not False,
            max_request_tokens=self._limits.max_request_tokens,
        )
        generation, _ = body.prepare(self._service, base, self._models.name)
        return generation.engine_requests[0].prompt

    def _text_ids(self, text: str) -> list[int]:
        # Clients learn the end token's id by asking for its name. Within other text, the name is only text.
        if text == END_OF_TEXT_NAME:
            return [END_OF_TEXT]
        limit = self._limits.max_request_tokens
        try:
            return self._engine.tokenizer.encode(text, limit)
        except TooManyTokens:
            raise PromptTooLong(f"the prompt has more tokens than the limit of {limit}", "prompt") from None

    def _detokenize(self, tokens: list[int]) -> object:
        checked_ids(tokens, self._engine.vocab_size, "tokens")
        tokenizer, limit = self._engine.tokenizer, self._limits.max_body
        pieces = tokenizer.pieces
        if sum(len(pieces[token]) for token in tokens if token < len(pieces)) > limit:
            raise TooLarge(f"the text of these tokens is larger than the limit of {limit} bytes", "tokens")
        return {"prompt": END_OF_TEXT_NAME if tokens == [END_OF_TEXT] else tokenizer.decode(tokens)}
