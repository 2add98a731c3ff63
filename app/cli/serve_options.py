"""The options of `rwkv7 serve` alone. Each also reads a variable."""

import logging
import os
import re
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from rwkv7.cli.options import parse_duration, parse_size
from rwkv7.server.keys import BadKeys, Keys, own_owner, read_owners
from rwkv7.server.settings import MAX_CHOICES, Limits

logger = logging.getLogger(__name__)

PORT = 8000
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/?#*@\s]+")


def read_keys(given: list[str] | None, file: Path | None) -> Keys:
    option = "--api-key"
    try:
        owned = list(map(own_owner, given or ()))
        option = "--api-keys"
        return Keys([*owned, *(read_owners(file) if file else ())])
    except BadKeys as error:
        raise BadParameter(str(error), param_hint=option) from None


def _parse_port(text: str | int) -> int:
    # Kubernetes describes each service in variables, and for one named rwkv7 this is among them.
    if text == os.environ.get("RWKV7_PORT") and str(text).startswith("tcp://"):
        logger.info("RWKV7_PORT is a service's address, as Kubernetes sets it: using port %d", PORT)
        return PORT
    if not 0 <= (port := int(text)) <= 65535:
        raise BadParameter("it must be from 0 to 65535")
    return port


def _parse_origin(text: str) -> str:
    """As a browser writes it."""
    if not _ORIGIN.fullmatch(origin := text.lower().removesuffix("/")):
        raise BadParameter(f"{text!r} is not like https://chat.example.com, http://localhost:3000 or *")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _parse_host(text: str) -> str:
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", text, re.ASCII):
        raise BadParameter(f"{text!r} is not a name like chat.example.com, without a scheme or a port")
    return text.lower()


def _parse_grace(text: str) -> float:
    return 0 if text.strip() in ("0", "0s") else parse_duration(text)


def _option(flag: str, metavar: str, about: str, **more: Any) -> Any:
    variable = "RWKV7" + flag.partition("/")[0].removeprefix("-").replace("-", "_").upper()
    return Option(flag, envvar=variable, metavar=metavar or None, help=about, **more)


def _count(flag: str, about: str, most: int | None = None) -> Any:
    return _option(flag, "N", about, min=1, max=most)


def _size(flag: str, about: str, default: int) -> Any:
    about = f"{about} By default {default // 2**20}MiB."
    return _option(flag, "SIZE", about, parser=lambda text: parse_size(str(text)), show_default=False)


def _time(flag: str, about: str) -> Any:
    return _option(flag, "TIME", about, parser=lambda text: parse_duration(str(text)))


Host = Annotated[str, _option("--host", "HOST", "The address to listen on.")]
Port = Annotated[int, _option("--port", "PORT", "0 picks a free port.", parser=_parse_port)]
ServedNames = Annotated[
    list[str] | None,
    _option("--served-name", "NAME", "The model's name in the API. Repeatable; rwkv and rwkv7 always work too."),
]
States = Annotated[list[str] | None, _option("--state", "NAME=FILE", "A tuned starting state. Repeatable.")]
SessionTtl = Annotated[
    float | None, _time("--session-ttl", "Erase any session that has not changed for this long, such as 30d.")
]
PrefixCache = Annotated[
    bool,
    _option("--prefix-cache/--no-prefix-cache", "", "Resume requests without a session from states that others left."),
]

ApiKey = Annotated[
    list[str] | None, _option("--api-key", "KEY", "Require this key. Repeatable; each has its own sessions.")
]
ApiKeys = Annotated[Path | None, _option("--api-keys", "FILE", "Require a key from this file of 'owner key' lines.")]
Origins = Annotated[
    list[str] | None,
    _option("--allow-origin", "ORIGIN", "Let this site's pages call the server. Repeatable.", parser=_parse_origin),
]
Hosts = Annotated[
    list[str] | None,
    _option(
        "--allow-host",
        "NAME",
        "Answer under this name, besides addresses and local names. Repeatable.",
        parser=_parse_host,
    ),
]

MaxBody = Annotated[int, _size("--max-body", "The largest request body.", Limits.max_body)]
MaxImport = Annotated[int, _size("--max-import", "The largest imported session.", Limits.max_import)]
MaxSchema = Annotated[int, _size("--max-schema", "The most JSON in a request's tools and format.", Limits.max_schema)]
MaxHeaders = Annotated[int, _size("--max-headers", "The most bytes in a request's headers.", Limits.max_headers)]
MaxNesting = Annotated[int, _count("--max-nesting", "The most levels of JSON in a body.", Limits.max_nesting)]
MaxPromptTokens = Annotated[int | None, _count("--max-prompt-tokens", "The longest prompt, with its history.")]
MaxRequestTokens = Annotated[
    int, _count("--max-request-tokens", "The most tokens that one request brings, without a session's history.")
]
MaxN = Annotated[int, _count("--max-n", "The most choices for each prompt.", MAX_CHOICES)]
MaxStops = Annotated[int, _count("--max-stops", "The most stop strings.", Limits.max_stops)]
MaxSessions = Annotated[int, _count("--max-sessions", "The most sessions of one owner.")]
MaxPending = Annotated[int, _count("--max-pending", "The queue's depth: the most sequences that run or wait.")]
MaxPendingTokens = Annotated[int, _count("--max-pending-tokens", "The most prompt tokens that run or wait.")]
MaxPendingBytes = Annotated[
    int, _size("--max-pending-bytes", "Memory for the bodies of all requests together.", Limits.max_pending_bytes)
]
MaxResults = Annotated[
    int, _size("--max-results", "Memory for the tokens and log-probabilities of all replies.", Limits.max_results)
]

ClientTimeout = Annotated[
    float, _time("--client-timeout", "Drop a client that stops sending or reading for this long.")
]
StallTimeout = Annotated[
    float, _time("--stall-timeout", "Fail /health when the engine is stuck for this long; restart it at three times.")
]
ShutdownGrace = Annotated[
    float,
    _option(
        "--shutdown-grace",
        "TIME",
        "How long running requests may take to finish after SIGTERM.",
        parser=lambda text: _parse_grace(str(text)),
    ),
]
RequestLog = Annotated[bool, _option("--request-log/--no-request-log", "", "Write a line for each request.")]
