"""The tokenizer's routes, as lm-eval expects them, and those that show or count what the model reads for a chat."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import FailFast

from rwkv7.engine.token_ids import checked_ids
from rwkv7.errors import PromptTooLong, RequestError
from rwkv7.server.errors import TooLarge
from rwkv7.server.protocols.anthropic.body import MessagesBody
from rwkv7.server.protocols.body import JsonList, RequestBody
from rwkv7.server.protocols.generation_body import ConversationBody, SpecialTokens
from rwkv7.server.protocols.logprobs import END_OF_TEXT_NAME
from rwkv7.server.protocols.openai.body import ChatBody
from rwkv7.server.routes.base import ApiRequest, ApiRoute, answer_on_thread, documented, json_response, user_says
from rwkv7.service.generation import Generation
from rwkv7.service.request import GenerationRequest
from rwkv7.weights.tokenizer import END_OF_TEXT, TooManyTokens

router = APIRouter(tags=["Tokenizer"], route_class=ApiRoute)

_HI = {"messages": user_says("Hi")}
_SPECIAL_TOKENS = {"eos_token": END_OF_TEXT_NAME, "bos_token": END_OF_TEXT_NAME}


class TokenizeBody(RequestBody):
    prompt: str | None = None
    """Text to encode."""
    messages: JsonList | None = None
    """A conversation, in place of `prompt`. Any other field of a chat request may go with it."""
    tools: JsonList | None = None
    """The conversation's tools."""
    add_special_tokens: SpecialTokens = None


class DetokenizeBody(RequestBody):
    tokens: Annotated[list[int], FailFast()]
    """Token ids."""


@router.post(
    "/tokenize",
    openapi_extra=documented(
        body=TokenizeBody,
        examples={"Encode": {"prompt": "Hi"}, "Show a chat's prompt": _HI | {"reasoning_effort": "low"}},
        answer={"tokens": [0, 1097], "count": 2},
    ),
)
async def tokenize(request: ApiRequest) -> Response:
    """Turn text into ids, or show what the model reads for a chat request.

    For `messages`, the answer also has the `text` of the tokens.
    """
    data = await request.read()
    return await answer_on_thread(lambda: _tokenize(request, data))


@router.post("/detokenize", openapi_extra=documented({"prompt": "H"}, DetokenizeBody, {"Decode": {"tokens": [73]}}))
async def detokenize(request: ApiRequest) -> Response:
    """Turn ids into text."""
    body = await request.parse(DetokenizeBody)
    return await answer_on_thread(lambda: {"prompt": _decode(request, body.tokens)})


@router.get("/tokenizer_info", openapi_extra=documented(_SPECIAL_TOKENS | {"vocab_size": 65536}))
async def describe_tokenizer(request: ApiRequest) -> Response:
    """Describe the tokenizer."""
    return json_response(_SPECIAL_TOKENS | {"vocab_size": request.service.engine.vocab_size})


@router.post("/v1/messages/count_tokens", openapi_extra=documented({"input_tokens": 12}, MessagesBody, {"Count": _HI}))
async def count_tokens(request: ApiRequest) -> Response:
    """Count the tokens that the model would read for a request in Anthropic's format."""
    body = await request.parse(MessagesBody)

    def count() -> object:
        return {"input_tokens": _dry_run(request, body, request.base_request(body)).replies[0].prompt_tokens}

    return await answer_on_thread(count)


def _dry_run(request: ApiRequest, body: ConversationBody, base: GenerationRequest) -> Generation:
    """Prepare a request's generation without starting it. Its prompt may be too long to run: it is worth counting."""
    base = replace(base, attempt=None, max_prompt_tokens=None)
    generation, _ = body.prepare(request.service, base, request.shared.models.name)
    return generation


def _tokenize(request: ApiRequest, data: bytes) -> object:
    body = TokenizeBody.parse(data, request.limits)
    if body.prompt is None and body.messages is None:
        raise RequestError("give a prompt or messages", "prompt")
    if body.prompt is None:
        del body  # before the same data is parsed again
        tokens = list(_encode_chat(request, ChatBody.parse(data, request.limits)))
        return {"tokens": tokens, "count": len(tokens), "text": request.service.engine.tokenizer.decode(tokens)}
    if body.messages is not None:
        raise RequestError("messages cannot go with a prompt", "messages")
    if body.tools:
        raise RequestError("tools go with messages, not with a prompt", "tools")
    tokens = _encode(request, body.prompt)
    if body.add_special_tokens is not False and tokens[:1] != [END_OF_TEXT]:
        tokens.insert(0, END_OF_TEXT)
    return {"tokens": tokens, "count": len(tokens)}


def _encode_chat(request: ApiRequest, body: ChatBody) -> Sequence[int]:
    if body.session_id is not None:
        raise RequestError("session_id is not supported here: send the whole conversation", "session_id")
    base = replace(request.base_request(body), session_id=None)  # a client may send X-Session-Id with every request
    return _dry_run(request, body, base).engine_requests[0].prompt


def _encode(request: ApiRequest, text: str) -> list[int]:
    # Clients learn the end token's id by asking for its name. Within other text, the name is only text.
    if text == END_OF_TEXT_NAME:
        return [END_OF_TEXT]
    limit = request.limits.max_request_tokens
    try:
        return request.service.engine.tokenizer.encode(text, limit)
    except TooManyTokens:
        raise PromptTooLong(f"the prompt has more tokens than the limit of {limit}", "prompt") from None


def _decode(request: ApiRequest, tokens: list[int]) -> str:
    engine, limit = request.service.engine, request.limits.max_body
    checked_ids(tokens, engine.vocab_size, "tokens")
    pieces = engine.tokenizer.pieces
    if sum(len(pieces[token]) for token in tokens if token < len(pieces)) > limit:
        raise TooLarge(f"the text of these tokens is larger than the limit of {limit} bytes", "tokens")
    return END_OF_TEXT_NAME if tokens == [END_OF_TEXT] else engine.tokenizer.decode(tokens)
