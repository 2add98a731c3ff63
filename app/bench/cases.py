"""What is to be timed, and what came of it."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from rwkv7.errors import RequestError


class Case(NamedTuple):
    sequences: int
    tokens: int  # for each sequence

    @property
    def total(self) -> int:
        return self.sequences * self.tokens

    def __str__(self) -> str:
        return f"{self.sequences}x{self.tokens}"


def parse_cases(text: str) -> list[Case]:
    cases = []
    for word in text.split(","):
        match = re.fullmatch(r"\s*([1-9][0-9]{0,6})[xX×]([1-9][0-9]{0,6})\s*", word)
        if not match:
            raise RequestError(f"{word!r} is not a case: write sequences x tokens, as in 1x1,256x1,1x8192.", "cases")
        cases.append(Case(int(match[1]), int(match[2])))
    return cases


def check_context(cases: Iterable[Case], limit: int | None, prompt_tokens: int = 0) -> None:
    """Refuse a case that is longer than the model's context, if that has a limit."""
    for case in cases:
        if limit and prompt_tokens + case.tokens > limit:
            prompt = f" after {prompt_tokens:,} prompt tokens" if prompt_tokens else ""
            advice = "shorten it, or give a sliding --attention-window"
            raise RequestError(f"{case} does not fit the model's context of {limit:,}{prompt}: {advice}.", "cases")


class LongPrompt(NamedTuple):
    """A long prompt that the server read while all the rounds of a case ran."""

    tokens: int
    rounds: int
    seconds: float  # until it and they had all ended


@dataclass
class Result:
    case: Case
    seconds: float
    long_prompt: LongPrompt | None = None
    share_of_limit: float | None = None
    state_terabytes_per_second: float | None = None
    first_token_ms: float | None = None
    longest_pause_ms: float | None = None
    long_prompt_pause_ms: float | None = None  # the longest of those between its sending and its answer
    step_ms: float | None = None  # without speculation
    round_ms: float | None = None
    steps_per_round: float | None = None
    guesses_per_round: float | None = None  # of each sequence
    peers: dict[str, float] = field(default_factory=dict)  # tokens a second

    def as_json(self) -> dict[str, object]:
        """Return the figures by name, less those that do not apply."""
        inputs = ("case", "seconds", "long_prompt")
        figures = {name: value for name, value in asdict(self).items() if value and name not in inputs}
        rate = self.case.total / self.seconds
        return {"case": str(self.case), "tokens_per_second": rate, "milliseconds": 1000 * self.seconds} | figures
