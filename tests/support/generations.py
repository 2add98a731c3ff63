"""Requests to a service. The keywords are fields of `GenerationRequest`."""

from rwkv7 import SamplingParams
from rwkv7.chat.messages import parse_messages
from rwkv7.service.request import GenerationRequest, append_request

DEFAULTS = SamplingParams()


def chat(service, messages, params=DEFAULTS, **fields):
    return service.prepare(GenerationRequest(messages=parse_messages(messages), params=params, **fields))


def complete(service, prompts, params=DEFAULTS, **fields):
    return service.prepare(GenerationRequest(prompts=prompts, params=params, **fields))


def append(service, messages=None, text=None, **fields):
    return service.prepare(append_request(messages, text, **fields))
