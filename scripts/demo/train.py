"""Train the demo model for a fixed number of seconds. Run prepare.py first."""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import network
import numpy as np
import paths
import torch
from corpus import Batches
from lexicon import Lexicon
from optimiser import Optimiser
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch.nn import functional as F
from torch.utils.data import DataLoader

Batch = tuple[np.ndarray, np.ndarray]


class Trainer:
    """One training step over fixed buffers, so that it can be replayed from a CUDA graph."""

    def __init__(self, vocabulary: int, width: int, layers: int, rows: int, length: int, device: str) -> None:
        initial = network.initial_weights(vocabulary, width, layers)
        self.weights = {name: value.to(device).contiguous().requires_grad_() for name, value in initial.items()}
        self.optimiser = Optimiser(self.weights)
        self.tokens = torch.zeros(rows, length + 1, dtype=torch.long, device=device)
        self.importance = torch.zeros(rows, length + 1, device=device)
        self.states = torch.zeros(layers, rows * width // network.HEAD, network.HEAD, network.HEAD, device=device)
        self.losses = torch.zeros(2, device=device)

    def load(self, batch: Batch) -> None:
        self.tokens.copy_(torch.from_numpy(batch[0]))
        self.importance.copy_(torch.from_numpy(batch[1]))

    def step(self) -> None:
        weights = {name: value.bfloat16() for name, value in self.weights.items()}
        logits, states = network.forward(weights, self.tokens[:, :-1], self.states)
        losses = F.cross_entropy(logits.flatten(0, 1).float(), self.tokens[:, 1:].flatten(), reduction="none")
        importance = self.importance[:, 1:].flatten()
        loss = (losses * importance).sum() / importance.sum()
        loss.backward()
        self.optimiser.step()
        with torch.no_grad():
            # The first half of the rows never restart, which keeps the state stable over inputs of any length.
            running = states.shape[1] // 2
            self.states[:, :running] = states[:, :running]
            copied = importance > 1
            self.losses.copy_(torch.stack([loss, (losses * copied).sum() / copied.sum()]))

    def save(self, path: Path) -> None:
        weights = {name: value.detach().half().cpu() for name, value in self.weights.items()}
        if not all(value.isfinite().all() for value in weights.values()):
            raise SystemExit("Training diverged: lower the learning rates in optimiser.py.")
        save_file(weights, path)


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """The step as a CUDA graph. Capture needs a few ordinary runs on a side stream first."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def schedule(progress: float) -> float:
    """Warm up, hold, then fall linearly to zero."""
    return min(0.01 + progress / 0.02, 1.0, (1 - progress) / 0.7)


def train(trainer: Trainer, step: Callable[[], None], batches: Iterator[Batch], seconds: float, output: Path) -> None:
    start, steps = time.monotonic(), 0
    while (elapsed := time.monotonic() - start) < seconds:
        trainer.load(next(batches))
        trainer.optimiser.scale_rates(schedule(elapsed / seconds))
        step()
        steps += 1
        if steps % 100 == 0 or steps == 10:
            loss, copy_loss = trainer.losses.tolist()
            print(f"{elapsed:5.0f} s  step {steps}  loss {loss:.3f}  on copied values {copy_loss:.3f}", flush=True)
        if steps % 500 == 0:
            trainer.save(output)
    trainer.save(output)
    print(f"{steps} steps, {steps * trainer.tokens[:, 1:].numel():,} tokens; wrote {output}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=paths.MODEL)
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--rows", type=int, default=16, help="rows in a batch, an even number")
    parser.add_argument("--length", type=int, default=1024, help="tokens in a row, a multiple of 64")
    parser.add_argument("--no-graph", action="store_true", help="do not replay the step from a CUDA graph")
    args = parser.parse_args()

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer = Tokenizer.from_file(str(paths.TOKENIZER))
    data = Batches(Lexicon.load(paths.LEXICON), tokenizer, args.rows, args.length)
    groups = iter(DataLoader(data, batch_size=None, collate_fn=list, num_workers=min(8, (os.cpu_count() or 2) // 2)))
    batches = (batch for group in groups for batch in group)

    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    trainer = Trainer(tokenizer.get_vocab_size(), args.width, args.layers, args.rows, args.length, device)
    trainer.load(next(batches))
    step = captured(trainer.step) if device == "cuda" and not args.no_graph else trainer.step
    train(trainer, step, batches, args.seconds, args.output)


if __name__ == "__main__":
    main()
