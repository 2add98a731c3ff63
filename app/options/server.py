"""What the operator of a server can set."""

# ruff: noqa: RUF009  (`option` returns a `dataclasses.field`)

import logging
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from rwkv7.options.declare import option
from rwkv7.options.values import (
    COUNT,
    DURATION,
    DURATION_OR_ZERO,
    FILE,
    SIZE,
    SWITCH,
    ValueType,
    integer,
    repeated,
    text,
)
from rwkv7.sampling_params import SamplingParams
from rwkv7.server.keys import Keys

logger = logging.getLogger(__name__)

MAX_CHOICES = 16384  # prompts × n
_PORT = "8000"
_SCHEME_PORTS = {"http": ":80", "https": ":443"}


def _parse_port(value: str) -> int:
    # Kubernetes describes each service in variables, and for one named rwkv7 this is among them.
    if value == os.environ.get("RWKV7_PORT") and value.startswith("tcp://"):
        logger.info("RWKV7_PORT is a service's address, as Kubernetes sets it: using port %s", _PORT)
        value = _PORT
    return int(integer(0, 65535).parse(value))


def _parse_origin(value: str) -> str:
    """Return the origin as a browser writes it."""
    origin = value.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/?#*@\s]+", origin):
        raise ValueError(
            f"must be an origin: {value!r} is not like https://chat.example.com, http://localhost:3000 or *"
        )
    return origin.removesuffix(_SCHEME_PORTS.get(origin.partition(":")[0], ""))


def _parse_host(value: str) -> str:
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", value, re.ASCII):
        raise ValueError(f"must have no scheme or port: {value!r} is not a name like chat.example.com")
    return value.lower()


@dataclass(frozen=True, kw_only=True)
class StartOptions:
    """What `rwkv7 serve` reads once, to start a server."""

    host: str = option(text("HOST"), "The address to listen on.", "127.0.0.1")
    port: int = option(ValueType("PORT", _parse_port), "0 picks a free port.", _PORT)
    served_names: tuple[str, ...] = option(
        repeated(text("NAME")), "The model's name in the API; rwkv and rwkv7 always work too.", flag="served-name"
    )
    api_key: tuple[str, ...] = option(
        repeated(text("KEY")), "Require this key. Each has its own sessions.", secret=True
    )
    api_keys: Path | None = option(FILE, "Require a key from this file of 'owner key' lines.")
    stall_timeout: float = option(
        DURATION, "Fail /health when the engine is stuck for this long; restart it at three times that.", "60s"
    )


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_body: int = option(SIZE, "The largest request body.", "32MiB")  # some seven million tokens of English
    max_import: int = option(SIZE, "The largest imported session.", "128MiB")  # twice the largest model's state
    max_schema: int = option(SIZE, "The most JSON in a request's tools and format.", "32MiB")
    max_headers: int = option(SIZE, "The most bytes in a request's headers.", "1MiB")
    # Far more would parse, and then overflow the stack of whatever writes it again.
    max_nesting: int = option(integer(1, 200), "The most levels of JSON in a body.", "200")
    max_prompt_tokens: int | None = option(COUNT, "The longest prompt, with its history.")
    max_request_tokens: int = option(
        COUNT, "The most tokens that one request brings, without a session's history.", "4194304"
    )
    max_n: int = option(integer(1, MAX_CHOICES), "The most choices for each prompt.", "128")
    max_stops: int = option(integer(1, 256), "The most stop strings.", "256")
    max_pending: int = option(COUNT, "The queue's depth: the most sequences that run or wait.", "16384")
    max_pending_tokens: int = option(COUNT, "The most prompt tokens that run or wait.", "33554432")
    max_pending_bytes: int = option(
        SIZE, "Memory for each of: bodies that are arriving, whole bodies, and unread responses.", "256MiB"
    )
    max_results: int = option(SIZE, "Memory for the tokens and log-probabilities of all replies.", "1GiB")

    def for_model(self, context_length: int | None, ring_bytes: int) -> "Limits":
        """Refuse at once what the model cannot read, and have the defaults allow for the rings in an export."""
        lengths = filter(None, (self.max_prompt_tokens, context_length))
        defaults = [
            name for name in ("max_import", "max_pending_bytes") if getattr(self, name) == getattr(Limits, name)
        ]
        widened = {name: getattr(self, name) + ring_bytes for name in defaults}
        return replace(self, max_prompt_tokens=min(lengths, default=None), **widened)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """How a running server treats its requests."""

    origins: tuple[str, ...] = option(
        ValueType("ORIGIN", _parse_origin, tuple), "Let this site's pages call the server.", flag="allow-origin"
    )
    hosts: tuple[str, ...] = option(
        ValueType("NAME", _parse_host, tuple),
        "Answer under this name, besides addresses and local names.",
        flag="allow-host",
    )
    # Long, because a program may be paused in a debugger or behind a pager.
    client_timeout: float = option(DURATION, "Drop a client that stops sending or reading for this long.", "10m")
    shutdown_grace: float = option(
        DURATION_OR_ZERO, "How long running requests may take to finish after SIGTERM.", "30s"
    )
    request_log: bool = option(SWITCH, "Write a line for each request.", True)
    limits: Limits = field(default_factory=Limits)
    sampling: SamplingParams = field(default_factory=SamplingParams)  # for the fields that a request leaves open
    more_names: tuple[str, ...] = ()  # of the served model
    keys: Keys = field(default_factory=Keys)
    keep_alive: float = 5  # seconds of silence after which a stream gets an event that says nothing
