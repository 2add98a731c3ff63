"""What an operator can set. The command line takes its defaults from here, so this imports little."""

from dataclasses import dataclass, field

from rwkv7.server.keys import Keys

MAX_CHOICES = 16384  # prompts × n


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_body: int = 64 * 2**20  # bytes; some fifteen million tokens of English
    max_import: int = 2**30  # bytes of an exported session, which has a state
    max_nesting: int = 200  # far more would parse, and then overflow the stack of whatever writes it again
    max_prompt_tokens: int | None = None  # of one prompt, with its history
    max_n: int = 128
    max_stops: int = 256
    max_schema: int = max_body  # bytes of a request's tools and format
    max_headers: int = 2**20  # bytes
    max_pending: int = 16384  # sequences that run or wait
    max_pending_tokens: int = 2**26  # in their prompts


@dataclass(frozen=True, kw_only=True)
class Settings:
    more_names: tuple[str, ...] = ()  # of the served model
    keys: Keys = field(default_factory=Keys)
    origins: tuple[str, ...] = ()  # of the web pages that may call the server, or "*"
    hosts: tuple[str, ...] = ()  # the public names that it answers under; with keys, none means any
    limits: Limits = field(default_factory=Limits)
    client_timeout: float = 600  # seconds; a program may be paused in a debugger, or behind a pager
    shutdown_grace: float = 30
    request_log: bool = True
