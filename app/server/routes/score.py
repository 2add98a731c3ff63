"""The route that scores continuations of a context."""

from typing import Any

from fastapi import APIRouter, Response
from pydantic import SkipValidation

from rwkv7 import thread_offload
from rwkv7.errors import RequestError
from rwkv7.options.server import MAX_CHOICES, Limits
from rwkv7.server.protocols.body import RequestBody
from rwkv7.server.protocols.generation_body import SpecialTokens, StartingState
from rwkv7.server.routes.base import ApiRequest, ApiRoute, documented, json_response
from rwkv7.server.streaming import running
from rwkv7.service.request import GenerationRequest
from rwkv7.service.scoring import Scoring
from rwkv7.service.service import PROMPT_COST

router = APIRouter(prefix="/v1", tags=["Generation"], route_class=ApiRoute)


class ScoreBody(RequestBody):
    context: SkipValidation[str | list[int]]
    """Text or token ids. It is read once."""
    continuations: SkipValidation[list[Any]]
    """A list of texts, or of lists of token ids. Each text is tokenised by itself, so begin a word with its space."""
    model: str | None = None
    """The served model's name, or that of a tuned state. Optional."""
    state: StartingState = None
    add_special_tokens: SpecialTokens = None
    session_id: str | None = None
    """Not supported: send the whole context."""

    def _check_values(self, limits: Limits) -> None:
        if isinstance(self.continuations, list) and len(self.continuations) > MAX_CHOICES:
            raise RequestError(f"continuations takes at most {MAX_CHOICES} items", "continuations")


@router.post(
    "/score",
    openapi_extra=documented(
        body=ScoreBody,
        examples={"Choose a label": {"context": "A river is", "continuations": [" wet.", " a small bird."]}},
        answer={
            "object": "list",
            "data": [{"object": "score", "index": 0, "score": -9.5, "tokens": 2}],
            "usage": {"prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": 0}},
        },
    ),
)
async def score_continuations(request: ApiRequest) -> Response:
    """Score continuations of a context.

    A `score` is the continuation's log-probability, summed over its `tokens`.
    """
    scoring, model = await thread_offload.run(_prepare, request, await request.read())
    async with running(scoring.generation, request.shared.admission, request.record, request.receive):
        async for _ in scoring.generation:
            pass
    return await thread_offload.run(_answer, scoring, model)


def _prepare(request: ApiRequest, data: bytes) -> tuple[Scoring, str]:
    models, limits = request.shared.models, request.limits
    body = ScoreBody.parse(data, limits)
    if body.session_id is not None or "x-session-id" in request.headers:
        raise RequestError("session_id is not supported here: send the whole context", "session_id")
    request.shared.admission.check_room(request.owner)
    base = GenerationRequest(
        owner=request.owner,
        state=models.state_for(request.owner, body.model, body.state),
        add_special_tokens=body.add_special_tokens is not False,
        max_prompt_tokens=limits.max_prompt_tokens,
        max_request_tokens=limits.max_request_tokens,
    )
    return request.service.prepare_scoring(base, body.context, body.continuations), body.model or models.name


def _answer(scoring: Scoring, model: str) -> Response:
    scores, context = scoring.scores(), scoring.generation.replies[0]
    thread_offload.charge(len(scores) * PROMPT_COST)
    data = [
        {"object": "score", "index": index, "score": each.logprob, "tokens": each.tokens}
        for index, each in enumerate(scores)
    ]
    tokens = context.prompt_tokens + sum(each.tokens for each in scores)
    details = {"cached_tokens": context.cached_tokens}
    usage = {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": details}
    return json_response({"object": "list", "model": model, "data": data, "usage": usage})
