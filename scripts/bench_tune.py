"""Time training on a GPU: the WKV kernels beside flash-linear-attention's (`pip install fla-core`), then whole steps.

python scripts/bench_tune.py [--tokens 4096] [--heads 32] [--size 1.5B] [--only kernels|steps]
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

from rwkv7.autograd import wkv7
from rwkv7.bench.clock import median_seconds
from rwkv7.kernels.wkv.common import FASTEST_LOG_DECAY
from rwkv7.model.backends.choice import choose_backend
from rwkv7.model.formats.dense import FLOAT16
from rwkv7.model.loader import load_network
from rwkv7.model.training.objective import Objective, Sample
from rwkv7.tuning.trainer import Trainer
from rwkv7.weights.synthetic import synthetic_checkpoint

DEVICE = torch.device("cuda", 0)
STEPS = 10

Recurrence = Callable[..., tuple[torch.Tensor, torch.Tensor]]


def draw(tokens: int, heads: int) -> list[torch.Tensor]:
    """r, w, k, v, a and b in fp16, and an fp32 state."""
    r, k, v, decay, rate, key = torch.randn(6, tokens, heads, 64, device=DEVICE)
    removal, w = F.normalize(key, dim=-1), FASTEST_LOG_DECAY * (2 * decay - 3).sigmoid()
    rows = [x.half() for x in (r / 2, w, k / 2, v / 2, -removal, removal * rate.sigmoid())]
    return [*rows, torch.randn(1, heads, 64, 64, device=DEVICE)]


def fla_settings() -> Iterator[tuple[str, Recurrence]]:
    """Yield fla's kernel at each setting. It takes a batch axis in front, and a state with its last axes swapped."""
    from fla.ops.rwkv7 import chunk_rwkv7

    def run(*inputs: torch.Tensor, **setting: object) -> tuple[torch.Tensor, torch.Tensor]:
        fastest = {"safe_gate": True, "lower_bound": -0.6066}
        return chunk_rwkv7(*inputs[:6], initial_state=inputs[6], output_final_state=True, **fastest, **setting)

    for size, keeps in itertools.product((64, 32, 16), (True, False)):
        yield f"chunk_size={size}, disable_recompute={keeps}", partial(run, chunk_size=size, disable_recompute=keeps)


def both_passes(run: Recurrence, inputs: list[torch.Tensor], upstream: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(run(*leaves), leaves, upstream)


def milliseconds(work: Callable[[], object]) -> str:
    """Time `work` replayed from a CUDA graph, which leaves out Python, and then called as it is."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return " ".join(f"{median_seconds(each, DEVICE) * 1000:8.3f}" for each in (graph.replay, work))


def time_kernels(tokens: int, heads: int) -> None:
    inputs = draw(tokens, heads)
    upstream = [torch.randn_like(inputs[0]), torch.randn_like(inputs[6])]
    ours = partial(both_passes, partial(wkv7, lengths=[tokens]), inputs, upstream)
    print(f"Forward and backward, {tokens} tokens, {heads} heads: ms in a graph, ms from Python, largest difference")
    print(f"{'rwkv7':<44} {milliseconds(ours)}")

    def for_fla(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [*(x[None] for x in tensors[:-1]), tensors[-1].mT.contiguous()]

    expected = for_fla([x.float() for x in ours()])
    for name, run in fla_settings():
        theirs = partial(both_passes, run, for_fla(inputs), for_fla(upstream))
        difference = max(float((x - y).norm() / y.norm()) for x, y in zip(theirs(), expected, strict=True))
        print(f"{'fla, ' + name:<44} {milliseconds(theirs)} {difference:8.4f}", flush=True)


def time_steps(tokens: int, size: str) -> None:
    """Time the command's own trainer, with a loss on every token."""
    checkpoint = synthetic_checkpoint(size, str(DEVICE))
    objective = Objective(load_network(checkpoint, choose_backend(checkpoint.shape, DEVICE, FLOAT16)))
    del checkpoint
    print(f"Steps of {tokens} tokens at {size}: tokens a second, peak GB allocated, peak GB reserved")
    for length in (tokens, 512, 32):
        batch = [Sample(row.tolist(), 1) for row in torch.randint(1, 65530, (tokens // length, length + 1))]
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        trainer = Trainer(objective, itertools.repeat(batch), [batch], 1 + STEPS, 0.3, keep=lambda state: None)
        first, *_, last = [history.seconds for history in trainer.run()]
        peaks = torch.cuda.max_memory_allocated() / 1e9, torch.cuda.max_memory_reserved() / 1e9
        print(f"{len(batch):4} x {length:<5} {STEPS * tokens / (last - first):10,.0f} {peaks[0]:6.2f} {peaks[1]:6.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--heads", type=int, default=32)
    parser.add_argument("--size", default="1.5B")
    parser.add_argument("--only", choices=["kernels", "steps"])
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(DEVICE))
    if arguments.only != "steps":
        time_kernels(arguments.tokens, arguments.heads)
    if arguments.only != "kernels":
        time_steps(arguments.tokens, arguments.size)


if __name__ == "__main__":
    main()
