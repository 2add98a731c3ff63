"""The device's side of speculation: what `--speculate` asks for, and the passes that it adds."""

from typing import NamedTuple

import torch

from rwkv7.engine.sampler import Sampler
from rwkv7.engine.speculation.policy import CPU_COSTS, GPU_COSTS
from rwkv7.engine.step import DrafterChunk, SpeculationConfig, Step
from rwkv7.model.backends.base import Backend
from rwkv7.model.drafter.drafter import Drafter, Span, drafter_bytes, drafter_state
from rwkv7.model.memory import NO_SPECULATION, SpeculationBytes
from rwkv7.model.runner import Runner
from rwkv7.model.state import StateLayout
from rwkv7.model.verifier import Verifier
from rwkv7.options.engine import EngineOptions
from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.drafter import DrafterSource
from rwkv7.weights.drafter_source import open_drafter
from rwkv7.weights.errors import LoadError
from rwkv7.weights.source import ModelSource


class Speculation(NamedTuple):
    """What is known before the model is loaded, and what its loading has to allow for."""

    enabled: bool
    model: Checkpoint
    drafter: DrafterSource | None = None
    fixed_guesses: int | None = None

    @classmethod
    def choose(cls, options: EngineOptions, model: ModelSource, device: torch.device) -> "Speculation":
        name = "lookup" if options.speculate is None else options.speculate
        if not isinstance(name, str):
            raise LoadError(f"speculate must be 'off', 'lookup' or a drafter's path, not {name!r}.")
        drafter = None if name in ("off", "lookup") else open_drafter(name, model, str(device))
        return cls(name != "off", model.checkpoint, drafter, options.fixed_guesses)

    @property
    def taps(self) -> tuple[int, ...]:
        return self.drafter.taps if self.drafter else ()

    def slot_layout(self, backend: Backend) -> StateLayout:
        """Return what each slot holds beside the model's state."""
        return drafter_state(self.drafter, backend) if self.drafter else StateLayout(())

    def nbytes(self, backend: Backend) -> SpeculationBytes:
        if not self.drafter:
            return NO_SPECULATION._replace(verifies=self.enabled)
        per_row = len(self.taps) * self.model.shape.width * backend.activation_dtype.itemsize
        return SpeculationBytes(True, drafter_bytes(self.drafter, backend), self.slot_layout(backend).nbytes, per_row)


class Speculator:
    """Runs rounds, and the drafter. A round has the steps of a plain pass, under the same names.

    Attributes:
        sample: Takes the number of rows that `forward` returned, fills `tokens`, and marks the rows to keep.
    """

    def __init__(self, speculation: Speculation, runner: Runner, sampler: Sampler) -> None:
        backend, source = runner.network.backend, speculation.drafter
        self._runner, self._verifier = runner, Verifier(runner)
        self._drafter = Drafter(source, speculation.model, runner, self._verifier.drafts) if source else None
        self.logits = self._verifier.logits
        self.tokens = torch.zeros(len(self.logits), dtype=torch.int32, device=backend.device)
        self.sample = sampler.for_rounds(self._verifier, self.tokens)
        costs, window = GPU_COSTS if backend.on_gpu else CPU_COSTS, self._drafter.window if self._drafter else 0
        self.config = SpeculationConfig(self._verifier.most_rows, costs, window, speculation.fixed_guesses)

    def forward(self, step: Step) -> int:
        return self._verifier.forward(step.feeds, ahead=step.follows_round)

    def finish(self, step: Step, rows: int) -> None:
        """Queue the work that a step's tokens do not wait for, be it a round or not."""
        if step.is_round:
            self._verifier.keep(rows)
        if self._drafter and step.is_round:
            self._drafter.read_round(step.feeds, self.tokens, self._verifier.rows, step.drafts)
        elif self._drafter and step.drafter_chunks:
            self._drafter.read([self._span(step, chunk) for chunk in step.drafter_chunks], step.drafts)

    def _span(self, step: Step, chunk: DrafterChunk) -> Span:
        feed = step.feeds[chunk.feed]
        rows_to_end = feed.position + len(feed.tokens) - chunk.position
        return Span(feed.slot, chunk.position, self._runner.last_rows[chunk.feed] + 1 - rows_to_end, chunk.next_tokens)
