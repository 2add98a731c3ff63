"""The device's side of speculation: what `--speculate` asks for, and the passes that it adds."""

from typing import NamedTuple

import torch

from rwkv7.engine.sampler import Sampler
from rwkv7.engine.speculation.policy import CPU_COSTS, GPU_COSTS
from rwkv7.engine.step import SpeculationConfig, Step
from rwkv7.model.memory import SpeculationBytes
from rwkv7.model.runner import Runner
from rwkv7.model.verifier import Verifier
from rwkv7.options.engine import EngineOptions
from rwkv7.weights.errors import LoadError
from rwkv7.weights.source import ModelSource


class Speculation(NamedTuple):
    """What is known before the model is loaded."""

    fixed_guesses: int | None

    @classmethod
    def choose(cls, options: EngineOptions, model: ModelSource) -> "Speculation | None":
        name = options.speculate
        if name == "off":
            return None
        if name not in (None, "lookup"):
            raise LoadError(f"Speculate with off or lookup, not {name!r}.")
        return cls(options.fixed_guesses)

    def nbytes(self) -> SpeculationBytes:
        return SpeculationBytes(verifies=True)


class Speculator:
    """Runs rounds.

    Attributes:
        sample: Takes the verifier's number of rows, fills `tokens`, and marks the rows to keep.
    """

    def __init__(self, speculation: Speculation, runner: Runner, sampler: Sampler) -> None:
        backend = runner.network.backend
        self.verifier = Verifier(runner)
        self.tokens = torch.zeros(self.verifier.most_rows, dtype=torch.int32, device=backend.device)
        self.sample = sampler.for_rounds(self.verifier, self.tokens)
        costs = GPU_COSTS if backend.on_gpu else CPU_COSTS
        self.config = SpeculationConfig(self.verifier.most_rows, costs, 0, speculation.fixed_guesses)

    def finish(self, step: Step, rows: int) -> None:
        """Queue the work that a step's tokens do not wait for. The host schedules the next step meanwhile."""
        if step.is_round:
            self.verifier.keep(rows)
