"""Loss by position with an fp16 state against an fp32 one, decoding a long text one token at a time.

python scripts/state_drift.py [MODEL [TEXT]]
"""

import sys
from itertools import pairwise
from pathlib import Path

import torch

from rwkv7.engine.executor import Executor
from rwkv7.kernels.sequence_feed import Feed
from rwkv7.options.engine import EngineOptions

BOUNDS = [0, 1000, 2000, 4000, 8000, 16000, 32000]
SEPARATOR = "\n<|rwkv_end_of_text|>\n"


def losses(model: str, text: str, state_dtype: str) -> torch.Tensor:
    executor = Executor(EngineOptions(model=model, state_dtype=state_dtype, max_batch=1))
    runner, encode = executor.runner, executor.info.tokenizer.encode
    # One document, because token 0 all but resets the state, and with it the error.
    tokens = [0, *encode(text.replace(SEPARATOR, "\n\n"))][: BOUNDS[-1] + 1]
    with executor.active():
        runner.pool.clear([0])
        found = []
        for position, (token, target) in enumerate(pairwise(tokens)):
            runner.forward([Feed(0, position, [token])])
            found.append(-runner.logits[0].log_softmax(0)[target])
        return torch.stack(found)


def main(model: str = "demo", path: Path | str = Path(__file__).parents[1] / "tests/data/held_out.txt") -> None:
    text = Path(path).read_text(encoding="utf-8")
    full, half = losses(model, text, "float32"), losses(model, text, "float16")
    print("| Positions | fp32 state | fp16 state | Largest difference at one token |\n|---|---:|---:|---:|")
    for start, end in pairwise(BOUNDS):
        a, b = full[start:end], half[start:end]
        if len(a):
            print(f"| {start:,}–{start + len(a):,} | {a.mean():.4f} | {b.mean():.4f} | {(a - b).abs().max():.3f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
