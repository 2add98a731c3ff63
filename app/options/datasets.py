"""How a data file is read, and how a state is tuned on it. These belong to one run, so they have no variables."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from rwkv7.errors import RequestError
from rwkv7.options.declare import option
from rwkv7.options.values import COUNT, INTEGER, RATE, integer, text

_option = partial(option, has_variable=False)


def _column(role: str, holds: str) -> Any:
    return _option(text("NAME"), f"The column or field with {holds}.", flag=f"{role}-column")


@dataclass(frozen=True, kw_only=True)
class ColumnNames:
    """The columns that the user has named, in place of the usual names."""

    question: str | None = _column("question", "the user's message")
    answer: str | None = _column("answer", "the reply to learn")
    system: str | None = _column("system", "the system text")
    thought: str | None = _column("thought", "the thought before the reply")
    text: str | None = _column("text", "raw text, in no chat format")

    def __post_init__(self) -> None:
        if self.text and (self.question or self.answer):
            raise RequestError("Name a column of text, or those of a question and its answer, but not both.")

    def given(self) -> dict[str, str]:
        """Return the names that are set, by their role."""
        return {role: name for role, name in vars(self).items() if name}


@dataclass(frozen=True, kw_only=True)
class TuneOptions:
    steps: int | None = _option(COUNT, "By default three passes over the data, and at least 40.")
    learning_rate: float = _option(RATE, "The largest step, as a share of a typical state's size.", "0.3")
    batch_tokens: int | None = _option(COUNT, "Tokens a step: by default 4096 on a GPU and 512 on a CPU.")
    held_out: int | None = _option(
        integer(0), "Examples that choose the best state and are not learnt from. By default a tenth, up to 100."
    )
    seed: int = _option(INTEGER, "Decides the order, and what is held out.", "0")
