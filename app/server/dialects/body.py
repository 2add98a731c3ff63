"""The fields that every generating route takes: OpenAI's for sampling, and those of vLLM and other RWKV servers."""

from typing import Annotated, ClassVar, TypeVar

from pydantic import Strict

from rwkv7.engine.errors import RequestError
from rwkv7.engine.params import SamplingParams
from rwkv7.server.dialects.wire import Wire
from rwkv7.server.schemas import Fields
from rwkv7.server.settings import Limits
from rwkv7.sessions.context import Context
from rwkv7.sessions.job import Job
from rwkv7.sessions.service import Service

T = TypeVar("T")

# The fields that a sampling parameter can come from. The first that is given is named in an error.
_SOURCES = {
    "max_tokens": ("max_completion_tokens", "max_output_tokens"),
    "presence_penalty": ("presence_penalty", "alpha_presence"),
    "frequency_penalty": ("frequency_penalty", "alpha_frequency"),
    "penalty_decay": ("penalty_decay", "alpha_decay"),
    "stop": ("stop", "stop_sequences", "stop_tokens"),
}


class Body(Fields):
    # What this API calls the fields that the service's errors name.
    own_names: ClassVar[dict[str, str]] = {}

    model: str | None = None
    state: str | None = None
    session_id: str | None = None
    session_turn: int | None = None
    stream: bool | None = None
    add_special_tokens: bool | None = None

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    penalty_decay: float | None = None
    alpha_presence: float | None = None
    alpha_frequency: float | None = None
    alpha_decay: float | None = None
    logit_bias: dict[Annotated[int, Strict(False)], float] | None = None  # JSON keys are strings
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    stop_tokens: list[int | str] | None = None
    ignore_eos: bool | None = None

    @property
    def slow(self) -> bool:
        """Whether `prepare` compiles a schema or reads stored responses, and so may take long however short it is."""
        raise NotImplementedError

    def prepare(self, service: Service, context: Context, model: str) -> tuple[Job, Wire]:
        try:
            return self._prepare(service, context, model)
        except RequestError as error:
            given = (name for name in _SOURCES.get(error.param or "", ()) if name in self.given())
            if error.param and (name := next(given, self.own_names.get(error.param))):
                raise type(error)(str(error).replace(error.param, name, 1), name) from None
            raise

    def _prepare(self, service: Service, context: Context, model: str) -> tuple[Job, Wire]:
        raise NotImplementedError

    def _check_counts(self, limits: Limits) -> None:
        if len(self._stops()) > limits.max_stops:
            name = next(name for name in _SOURCES["stop"] if name in self.given())
            raise RequestError(f"{name} takes at most {limits.max_stops} strings", name)

    def _stops(self) -> list[str]:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return stop + [item for item in self.stop_tokens if isinstance(item, str)] if self.stop_tokens else stop

    def _params(self, max_tokens: int | None) -> SamplingParams:
        return SamplingParams(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            presence_penalty=first(self.presence_penalty, self.alpha_presence),
            frequency_penalty=first(self.frequency_penalty, self.alpha_frequency),
            penalty_decay=first(self.penalty_decay, self.alpha_decay),
            logit_bias=self.logit_bias,
            stop=self._stops(),
            stop_token_ids=(self.stop_token_ids or []) + [t for t in self.stop_tokens or () if isinstance(t, int)],
            ignore_eos=bool(self.ignore_eos),
        )


def first(*values: T | None) -> T | None:
    for value in values:
        if value is not None:
            return value
    return None
