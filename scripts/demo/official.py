"""Runs the demo model through the official `rwkv` package, in fp32 on the CPU, independently of our own code."""

import os
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor

State = list[Tensor]

FAKE_THINK = "Assistant: <think></think"
STOP = "\n\nUser:"
REPLY_LIMIT = 200


class OfficialModel:
    def __init__(self, weights: Path, tokenizer: Path) -> None:
        os.environ["RWKV_V7_ON"] = "1"  # read when the package is imported
        from rwkv.model import RWKV

        self.tokenizer = Tokenizer.from_file(str(tokenizer))
        with tempfile.TemporaryDirectory() as folder:
            torch.save(load_file(weights), f"{folder}/demo.pth")
            self._model = RWKV(f"{folder}/demo", "cpu fp32")

    def losses(self, tokens: list[int]) -> Tensor:
        """The loss in nats of every token but the first, from a fresh state."""
        logits, _ = self._model.forward(tokens, None, full_output=True)
        return torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:]), reduction="none")

    def read(self, text: str, state: State | None = None) -> tuple[Tensor, State]:
        """Leaves `state` as it was. A fresh state reads token 0 first."""
        tokens = self.tokenizer.encode(text).ids
        if state is None:
            return self._model.forward([0, *tokens], None)
        return self._model.forward(tokens, [part.clone() for part in state])

    def write(self, logits: Tensor, state: State, generator: torch.Generator | None) -> str:
        """Greedy without a generator; with one, the chat defaults (top-p 0.5, presence 2, frequency 0.1)."""
        tokens: list[int] = []
        counts = torch.zeros_like(logits)
        while len(tokens) < REPLY_LIMIT and STOP not in self.tokenizer.decode(tokens):
            if generator is None:
                token = int(logits.argmax())
            else:
                token = _nucleus(logits - 2 * (counts > 0) - 0.1 * counts, 0.5, generator)
            if token == 0:
                break
            tokens.append(token)
            counts *= 0.99
            counts[token] += 1
            logits, state = self._model.forward([token], state)
        return self.tokenizer.decode(tokens).partition(STOP)[0]


class Chat:
    """A conversation as a server holds it: earlier replies are read again, without their thoughts."""

    def __init__(self, model: OfficialModel, generator: torch.Generator | None, system: str = "") -> None:
        self._model, self._generator = model, generator
        self._state: State | None = None
        self._unread = f"System: {system}\n\n" if system else ""

    def say(self, text: str, cue: str = FAKE_THINK) -> str:
        _, self._state = self._model.read(f"{self._unread}User: {text}\n\n", self._state)
        written = self._model.write(*self._model.read(cue, self._state), self._generator)
        reply = (cue.removeprefix("Assistant:") + written).rpartition("</think>")[2].strip()
        self._unread = f"Assistant: {reply}\n\n"
        return reply


def _nucleus(logits: Tensor, top_p: float, generator: torch.Generator) -> int:
    probabilities, order = logits.softmax(-1).sort(descending=True)
    kept = probabilities.cumsum(-1) - probabilities < top_p
    return int(order[torch.multinomial(probabilities * kept, 1, generator=generator)])
