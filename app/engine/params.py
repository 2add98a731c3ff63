"""How tokens are chosen, and when a reply ends."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from rwkv7.engine.errors import RequestError

_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 0, 2**31 - 1),
    "temperature": (Real, 0, 100),
    "top_p": (Real, 0, 1),
    "top_k": (Integral, -1, 2**31 - 1),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "presence_penalty": (Real, -100, 100),
    "frequency_penalty": (Real, -100, 100),
    "penalty_decay": (Real, 0, 1),
}
_MAX_BIAS = 100
_MOST_STOPS, _MOST_STOP_TOKENS = 256, 1024  # they are checked in the loop that all requests share
MAX_LOGPROBS = 20


@dataclass(frozen=True)
class Sampling:
    """`SamplingParams` with nothing left open, as the engine takes them. The defaults are those of raw text."""

    max_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_decay: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # report each token's log-probability, and this many of the likeliest
    grammar: str | None = None  # in llguidance's syntax, for all that is generated


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. A field left at None takes the default of the kind of request, chat or raw text.

    Attributes:
        max_tokens: The most tokens to generate.
        temperature: 0 is greedy. It applies after `top_p` and `top_k`, as RWKV's published settings assume.
        top_p: Keep the likeliest tokens that together reach this probability; 0 is greedy.
        top_k: Keep this many of the likeliest tokens; 0 or -1 keeps all.
        seed: Makes the sample repeatable.
        presence_penalty: Taken from the logit of every token generated so far.
        frequency_penalty: Taken from it again, times the token's count.
        penalty_decay: Multiplies all counts after each token; 1 gives OpenAI's penalty.
        logit_bias: Token id to a number from -100 to 100 that is added to its logit.
        stop: Text that ends the reply and is left out of it.
        stop_token_ids: Tokens that end the reply. They are in its `token_ids` but not in its text.
        ignore_eos: Go on past the model's own ending.
    """

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    penalty_decay: float | None = None
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        for name, (kind, low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                _check_number(name, value, kind, low, high)
        if not isinstance(self.logit_bias, Mapping | None):
            raise RequestError("logit_bias must map token ids to numbers", "logit_bias")
        for bias in (self.logit_bias or {}).values():
            _check_number("logit_bias", bias, Real, -_MAX_BIAS, _MAX_BIAS)
        if not isinstance(self.stop_token_ids, Sequence | None):
            raise RequestError("stop_token_ids must be a list of token ids", "stop_token_ids")
        if not isinstance(self.stop, Sequence | None) or not all(isinstance(s, str) and s for s in self._stops()):
            raise RequestError("stop must be a non-empty string or a list of them", "stop")
        if len(self._stops()) > _MOST_STOPS:
            raise RequestError(f"stop takes at most {_MOST_STOPS} strings", "stop")
        if len(self.stop_token_ids or ()) > _MOST_STOP_TOKENS:
            raise RequestError(f"stop_token_ids takes at most {_MOST_STOP_TOKENS} ids", "stop_token_ids")

    def over(self, defaults: Sampling) -> Sampling:
        """Fill the open fields from `defaults`. Stop strings add to the default ones, which `ignore_eos` lifts."""
        # As plain numbers: the engine's loop cannot work with NumPy's.
        numbers: dict[str, Any] = {
            name: int(value) if kind is Integral else float(value)
            for name, (kind, _, _) in _RANGES.items()
            if (value := getattr(self, name)) is not None
        }
        return dataclasses.replace(
            defaults,
            **numbers,
            logit_bias={token: float(bias) for token, bias in (self.logit_bias or {}).items()},
            stop=self._stops() + (() if self.ignore_eos else defaults.stop),
            stop_token_ids=tuple(self.stop_token_ids or ()),
            ignore_eos=bool(self.ignore_eos),
        )

    def _stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


def _check_number(name: str, value: float, kind: type, low: float, high: float) -> None:
    # Written so that NaN fails the comparison.
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:
        noun = "a whole number" if kind is Integral else "a number"
        raise RequestError(f"{name} must be {noun} from {low} to {high}, not {value!r:.40}", name)
