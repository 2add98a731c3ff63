"""The sampling fields: how tokens are chosen, and when a reply ends.

Each is declared once, in `_Fields`. The checks, the HTTP bodies and the API reference follow from `SAMPLING_FIELDS`.
"""

# ruff: noqa: RUF009  (`_field` and `_number` return `dataclasses.field`)

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Generic, NamedTuple, Never, TypeVar

from rwkv7.copying import replace
from rwkv7.errors import RequestError

MAX_LOGPROBS = 20
NO_LIMIT = 2**31 - 1
_MAX_BIAS = 100
_MAX_N = 16384
_MAX_STOPS, _MAX_STOP_TOKENS = 256, 1024  # they are checked in the loop that all requests share

Unset = TypeVar("Unset")


class SamplingField(NamedTuple):
    description: str
    default: Any  # for raw text
    aliases: tuple[str, ...] = ()  # its names in other servers' HTTP APIs
    kind: type | None = None  # int or float, for a number
    low: float = 0
    high: float = 0


def _field(description: str, default: object, aliases: tuple[str, ...] = ()) -> Any:
    return dataclasses.field(default=None, metadata={"declared": SamplingField(description, default, aliases)})


def _number(
    description: str, kind: type, *, default: float | None, within: tuple[float, float], aliases: tuple[str, ...] = ()
) -> Any:
    declared = SamplingField(description, default, aliases, kind, *within)
    return dataclasses.field(default=None, metadata={"declared": declared})


@dataclass(frozen=True, kw_only=True)
class _Fields(Generic[Unset]):
    """`Unset` is None where a caller may leave a field open, and Never where the engine reads it."""

    max_tokens: int | Unset = _number(
        "The most tokens to generate, thoughts included; -1 is no limit.",
        int,
        default=256,
        within=(-1, NO_LIMIT),
        aliases=("max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict"),
    )
    min_tokens: int | Unset = _number(
        "Generate this many tokens before a stop token or a stop string may end the reply.",
        int,
        default=0,
        within=(0, NO_LIMIT),
        aliases=("min_new_tokens",),
    )
    temperature: float | Unset = _number(
        "Divides the logits, before `top_p` and `min_p` apply; 0 is greedy.", float, default=1.0, within=(0, 100)
    )
    top_p: float | Unset = _number(
        "Keep the likeliest tokens that together reach this probability; 0 is greedy.",
        float,
        default=1.0,
        within=(0, 1),
    )
    top_k: int | Unset = _number(
        "Keep this many of the likeliest tokens; 0 or -1 keeps all.", int, default=0, within=(-1, NO_LIMIT)
    )
    min_p: float | Unset = _number(
        "Keep the tokens whose probability is at least this share of the likeliest one's.",
        float,
        default=0.0,
        within=(0, 1),
    )
    seed: int | None = _number(
        "Makes the sample repeatable; -1 is a random seed.", int, default=None, within=(-(2**63), 2**64 - 1)
    )
    presence_penalty: float | Unset = _number(
        "Taken from the logit of every token generated so far.",
        float,
        default=0.0,
        within=(-100, 100),
        aliases=("alpha_presence",),
    )
    frequency_penalty: float | Unset = _number(
        "Taken from the logit of every token generated so far, times the token's count.",
        float,
        default=0.0,
        within=(-100, 100),
        aliases=("alpha_frequency",),
    )
    penalty_decay: float | Unset = _number(
        "Multiplies all counts after each token; 1 gives OpenAI's penalty.",
        float,
        default=1.0,
        within=(0, 1),
        aliases=("alpha_decay",),
    )
    repetition_penalty: float | Unset = _number(
        "For each token in the prompt or the reply so far, divides a positive logit and multiplies a negative one.",
        float,
        default=1.0,
        within=(0.01, 100),
        aliases=("repeat_penalty", "rep_pen"),
    )
    logit_bias: Mapping[int, float] | Unset = _field(
        "Maps a token id to a number from -100 to 100 that is added to its logit.", {}
    )
    stop: str | Sequence[str] | Unset = _field(
        "Text that ends the reply and is left out of it.", (), aliases=("stop_sequences",)
    )
    stop_token_ids: Sequence[int] | Unset = _field(
        "Tokens that end the reply, besides token 0. They are in its `token_ids` but not in its text.", ()
    )
    ignore_eos: bool | Unset = _field("Go on past the model's own ending.", False)


SAMPLING_FIELDS: dict[str, SamplingField] = {
    field.name: field.metadata["declared"] for field in dataclasses.fields(_Fields)
}


@dataclass(frozen=True, kw_only=True)
class Sampling(_Fields[Never]):
    """The sampling of one sequence, as the engine takes it. A field that is left out has the default of raw text."""

    stop: tuple[str, ...] = ()
    logprobs: int | None = None  # report each token's log-probability, and this many of the likeliest
    grammar: str | None = None  # in llguidance's syntax, for all that is generated
    fallback_grammar: str | None = None  # a looser one, followed if `grammar` proves too costly

    def __post_init__(self) -> None:
        values = vars(self)
        for name, field in SAMPLING_FIELDS.items():
            if values[name] is None:
                values[name] = field.default


PREFILL_ONLY = Sampling(max_tokens=0)


@dataclass(frozen=True, kw_only=True)
class SamplingParams(_Fields[None]):
    """How to generate. A field left at None takes the default of the kind of request, chat or raw text.

    Attributes:
        n: How many replies to make for each prompt, which is read once. With a `seed`, reply i has `seed + i`.
        logprobs: Report each token's log-probability, and those of this many of the likeliest tokens.
    """

    # Only the Python API reads these two here. The service finds them in a `GenerationRequest`.
    n: int | None = None
    logprobs: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and _ALL_FIELDS[name].kind:
                _check_number(name, value, _ALL_FIELDS[name])
        self._check_biases()
        self._check_stops()

    def over(self, defaults: Sampling) -> Sampling:
        """Fill the open fields from `defaults`. Stop strings add to the default ones, which `ignore_eos` lifts."""
        given: dict[str, Any] = {}
        for name, value in vars(self).items():
            if value is not None and name in SAMPLING_FIELDS:
                kind = SAMPLING_FIELDS[name].kind
                if kind:
                    given[name] = kind(value)  # a plain number: the engine's loop cannot work with NumPy's
        if given.get("max_tokens") == -1:
            given["max_tokens"] = NO_LIMIT
        if given.get("seed") == -1:
            given["seed"] = None
        # A default limit gives way to a minimum that the caller has asked for.
        given.setdefault("max_tokens", max(defaults.max_tokens, given.get("min_tokens", 0)))
        return replace(
            defaults,
            **given,
            logit_bias={token: float(bias) for token, bias in (self.logit_bias or {}).items()},
            stop=self._stops() + (() if self.ignore_eos else defaults.stop),
            stop_token_ids=tuple(self.stop_token_ids or ()),
            ignore_eos=bool(self.ignore_eos),
        )

    def _stops(self) -> tuple[str, ...]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        return tuple(stop for stop in stops if stop != "")

    def _check_biases(self) -> None:
        if not isinstance(self.logit_bias, Mapping | None):
            raise RequestError("logit_bias must map token ids to numbers", "logit_bias")
        for bias in (self.logit_bias or {}).values():
            _check_number("logit_bias", bias, _BIAS)

    def _check_stops(self) -> None:
        if not isinstance(self.stop_token_ids, Sequence | None):
            raise RequestError("stop_token_ids must be a list of token ids", "stop_token_ids")
        if len(self.stop_token_ids or ()) > _MAX_STOP_TOKENS:
            raise RequestError(f"stop_token_ids takes at most {_MAX_STOP_TOKENS} ids", "stop_token_ids")
        if not isinstance(self.stop, Sequence | None) or not all(isinstance(stop, str) for stop in self._stops()):
            raise RequestError("stop must be a string or a list of strings", "stop")
        if len(self._stops()) > _MAX_STOPS:
            raise RequestError(f"stop takes at most {_MAX_STOPS} strings", "stop")


SamplingParams.__doc__ = (SamplingParams.__doc__ or "").rstrip() + "".join(
    f"\n        {name}: {field.description}" for name, field in SAMPLING_FIELDS.items()
)
_ALL_FIELDS = SAMPLING_FIELDS | {
    "n": SamplingField("Replies for each prompt.", 1, kind=int, low=1, high=_MAX_N),
    "logprobs": SamplingField("Alternatives for each token.", None, kind=int, low=0, high=MAX_LOGPROBS),
}
_BIAS = SamplingField("One token's bias.", 0.0, kind=float, low=-_MAX_BIAS, high=_MAX_BIAS)


def _check_number(name: str, value: Any, field: SamplingField) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    in_range = is_number and field.low <= value <= field.high  # NaN fails the comparison
    if not in_range or (field.kind is int and value != int(value)):
        noun = "a whole number" if field.kind is int else "a number"
        raise RequestError(f"{name} must be {noun} from {field.low} to {field.high}, not {value!r:.40}", name)
