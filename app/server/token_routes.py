"""The tokenizer's routes, as lm-eval expects them."""

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from rwkv7.engine.engine import Engine
from rwkv7.engine.messages import END_OF_TEXT
from rwkv7.engine.token_ids import checked_ids
from rwkv7.server.calls import answer, read_body
from rwkv7.server.dialects.logprobs import END_OF_TEXT_NAME
from rwkv7.server.errors import json_response
from rwkv7.server.schemas import Fields
from rwkv7.server.settings import Limits


class TokenizeBody(Fields):
    prompt: str
    add_special_tokens: bool | None = None


class DetokenizeBody(Fields):
    tokens: list[int]


def add_token_routes(app: Starlette, engine: Engine, limits: Limits) -> None:
    async def tokenize(request: Request) -> Response:
        data = await read_body(request, limits.max_body)
        return await answer(lambda: _tokenize(engine, TokenizeBody.parse(data, limits)))

    async def detokenize(request: Request) -> Response:
        data = await read_body(request, limits.max_body)
        return await answer(lambda: _detokenize(engine, DetokenizeBody.parse(data, limits)))

    async def info(request: Request) -> Response:
        names = dict.fromkeys(["eos_token", "bos_token"], END_OF_TEXT_NAME)
        return json_response({**names, "vocab_size": engine.vocab_size})

    app.add_route("/tokenize", tokenize, methods=["POST"])
    app.add_route("/detokenize", detokenize, methods=["POST"])
    app.add_route("/tokenizer_info", info, methods=["GET"])


def _tokenize(engine: Engine, body: TokenizeBody) -> object:
    # Clients learn the end token's id by asking for its name. Within other text, the name is only text.
    tokens = [END_OF_TEXT] if body.prompt == END_OF_TEXT_NAME else engine.tokenizer.encode(body.prompt)
    if body.add_special_tokens is not False and tokens[:1] != [END_OF_TEXT]:
        tokens = [END_OF_TEXT, *tokens]
    return {"tokens": tokens, "count": len(tokens)}


def _detokenize(engine: Engine, body: DetokenizeBody) -> object:
    checked_ids(body.tokens, engine.vocab_size, "tokens")
    return {"prompt": END_OF_TEXT_NAME if body.tokens == [END_OF_TEXT] else engine.tokenizer.decode(body.tokens)}
