"""The routes that run the model for a reply."""

from fastapi import APIRouter, Response

from rwkv7 import thread_offload
from rwkv7.server.protocols.anthropic.body import MessagesBody
from rwkv7.server.protocols.generation_body import GenerationBody
from rwkv7.server.protocols.openai.body import ChatBody, CompletionBody
from rwkv7.server.protocols.responses.body import ResponsesBody
from rwkv7.server.routes.base import ApiRequest, ApiRoute, documented, user_says
from rwkv7.server.routes.stored_responses import SAMPLE_RESPONSE
from rwkv7.server.streaming import GenerationResponse

router = APIRouter(prefix="/v1", tags=["Generation"], route_class=ApiRoute)

_RIVER, _WEATHER = user_says("What is a river?"), user_says("What is the weather in Paris?")
_CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 40}}, "required": ["city"]}
_TOOL = {"name": "get_weather", "description": "Get the weather in a city."}
_FUNCTION = _TOOL | {"parameters": _CITY}
_CITY_FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": _CITY}}
_REPLY = "A stream of water."
_USAGE = {"prompt_tokens": 16, "completion_tokens": 6, "prompt_tokens_details": {"cached_tokens": 0}}


@router.post(
    "/chat/completions",
    openapi_extra=documented(
        body=ChatBody,
        examples={
            "Chat": {"messages": _RIVER},
            "Stream a turn of a session": {"messages": user_says("I am Ada."), "session_id": "ada", "stream": True},
            "Think first": {"messages": _RIVER, "reasoning_effort": "low", "thinking_budget": 512},
            "Call a tool": {"messages": _WEATHER, "tools": [{"type": "function", "function": _FUNCTION}]},
            "Reply in JSON": {"messages": user_says("Name a city, in JSON."), "response_format": _CITY_FORMAT},
        },
        answer={
            "object": "chat.completion",
            "choices": [{"index": 0, "message": {"role": "assistant", "content": _REPLY}, "finish_reason": "stop"}],
            "usage": _USAGE,
        },
        streams=True,
    ),
)
async def create_chat_completion(request: ApiRequest) -> Response:
    """Reply to messages.

    Returns OpenAI's `chat.completion`, or a stream of `chat.completion.chunk`.
    """
    return await thread_offload.run(_prepare, request, ChatBody, await request.read())


@router.post(
    "/completions",
    openapi_extra=documented(
        body=CompletionBody,
        examples={
            "Continue": {"prompt": "A river is", "max_tokens": 32, "temperature": 0},
            "Score a text": {"prompt": "A river is wet.", "max_tokens": 0, "echo": True, "logprobs": 1},
            "Fill a gap": {"prompt": "def add(a, b):\n", "suffix": "\n\nprint(add(1, 2))"},
        },
        answer={"object": "text_completion", "choices": [{"text": " wet.", "finish_reason": "stop"}], "usage": _USAGE},
        streams=True,
    ),
)
async def create_completion(request: ApiRequest) -> Response:
    """Continue or score raw text.

    Returns OpenAI's `text_completion`, or a stream of them.
    """
    return await thread_offload.run(_prepare, request, CompletionBody, await request.read())


@router.post(
    "/responses",
    openapi_extra=documented(
        body=ResponsesBody,
        examples={
            "Respond": {"input": "What is a river?"},
            "Call a tool": {"input": _WEATHER, "tools": [{"type": "function", **_FUNCTION}]},
        },
        answer=SAMPLE_RESPONSE,
        streams=True,
    ),
)
async def create_response(request: ApiRequest) -> Response:
    """Create a response.

    Returns OpenAI's `response`, or a stream of its events.
    """
    return await thread_offload.run(_prepare, request, ResponsesBody, await request.read())


@router.post(
    "/messages",
    openapi_extra=documented(
        body=MessagesBody,
        examples={
            "Chat": {"messages": _RIVER, "max_tokens": 256},
            "Call a tool": {"messages": _WEATHER, "tools": [{**_TOOL, "input_schema": _CITY}]},
        },
        answer={
            "type": "message",
            "content": [{"type": "text", "text": _REPLY}],
            "stop_reason": "end_turn",
            "usage": {"input_tokens": 16, "cache_read_input_tokens": 0, "output_tokens": 6},
        },
        streams=True,
    ),
)
async def create_message(request: ApiRequest) -> Response:
    """Reply to messages, in Anthropic's format.

    Returns Anthropic's `message`, or a stream of its events.
    """
    return await thread_offload.run(_prepare, request, MessagesBody, await request.read())


def _prepare(request: ApiRequest, body_type: type[GenerationBody], data: bytes) -> Response:
    """Parse, check and tokenise a request. Sending the response runs it."""
    shared = request.shared
    body = body_type.parse(data, request.limits)
    base = request.base_request(body)
    if base.session_id is None:
        # This spares the tokenising. A turn is refused later, once it is known as an attempt.
        shared.admission.check_room(base.owner)
    generation, writer = body.prepare(request.service, base, body.model or shared.models.name)
    return GenerationResponse(generation, writer, shared.admission, stream=base.stream)
