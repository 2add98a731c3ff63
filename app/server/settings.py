"""What an operator can set. The command line takes its defaults from here, so this imports little."""

from dataclasses import dataclass, field

from rwkv7.server.keys import Keys

MAX_CHOICES = 16384  # prompts × n


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_body: int = 32 * 2**20  # bytes; some seven million tokens of English
    max_import: int = 128 * 2**20  # bytes of an exported session, of which the largest model's state is half
    max_nesting: int = 200  # far more would parse, and then overflow the stack of whatever writes it again
    max_prompt_tokens: int | None = None  # of one prompt, with its history
    max_request_tokens: int = 2**22  # that one request brings, in all of its prompts
    max_n: int = 128
    max_stops: int = 256
    max_schema: int = max_body  # bytes of a request's tools and format
    max_headers: int = 2**20  # bytes
    max_pending: int = 16384  # sequences that run or wait
    max_pending_tokens: int = 2**25  # in their prompts
    max_pending_bytes: int = 256 * 2**20  # of bodies that are arriving; of whole ones; and of responses not yet read
    max_results: int = 2**30  # bytes of memory for the tokens and log-probabilities of all requests


@dataclass(frozen=True, kw_only=True)
class Settings:
    more_names: tuple[str, ...] = ()  # of the served model
    keys: Keys = field(default_factory=Keys)
    origins: tuple[str, ...] = ()  # of the web pages that may call the server, or "*"
    hosts: tuple[str, ...] = ()  # the public names that it answers under; with keys, none means any
    limits: Limits = field(default_factory=Limits)
    client_timeout: float = 600  # seconds; a program may be paused in a debugger, or behind a pager
    keep_alive: float = 5  # seconds of silence after which a stream gets an event that says nothing
    shutdown_grace: float = 30
    request_log: bool = True
