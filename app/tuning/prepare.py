"""From examples and options to a trainer with its model loaded."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from random import Random

import torch

from rwkv7.chat.template import named_template, template_for
from rwkv7.model.backends.base import Backend
from rwkv7.model.backends.choice import choose_backend
from rwkv7.model.device import choose_device
from rwkv7.model.formats.base import Format
from rwkv7.model.formats.choice import choose_format
from rwkv7.model.formats.dense import FLOAT32
from rwkv7.model.loader import load_network
from rwkv7.model.memory import free_memory
from rwkv7.model.training.objective import Objective
from rwkv7.options.datasets import TuneOptions
from rwkv7.options.engine import EngineOptions
from rwkv7.tuning.batches import hold_out, pack, shuffled_batches
from rwkv7.tuning.examples import Example
from rwkv7.tuning.samples import to_samples
from rwkv7.tuning.trainer import Trainer
from rwkv7.weights.base_model import BaseModelRecord
from rwkv7.weights.errors import LoadError
from rwkv7.weights.shape import ModelShape
from rwkv7.weights.source import open_model
from rwkv7.weights.tuned import check_replaceable, write_tuned_state

log = logging.getLogger(__name__)

_GPU_TOKENS, _CPU_TOKENS = 4096, 512
_PASSES, _FEWEST_STEPS = 3, 40
_CHECKED_BATCHES = 4  # of the training samples, if none are held out


@contextmanager
def open_trainer(
    examples: Sequence[Example], output: Path, engine: EngineOptions, options: TuneOptions
) -> Iterator[tuple[Trainer, bool]]:
    """Yield a trainer that writes its best state to `output`, and whether it checks on held-out samples."""
    template = named_template(engine.template)
    check_replaceable(output)
    device = choose_device(engine.device)
    format = choose_format(engine.dtype, None, device)
    source = open_model(engine.model, engine.tokenizer, str(device))
    if source.checkpoint.shape.attention_layers:
        raise LoadError(f"{source.name} is an RWKV-X model, which cannot be tuned; use a plain RWKV-7 one.")
    template = template or template_for(source.origin)

    default_tokens = _CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS
    tokens, random = options.batch_tokens or default_tokens, Random(options.seed)
    groups = to_samples(examples, template, source.tokenizer, max(tokens, _GPU_TOKENS))
    training, held_out = hold_out(groups, options.held_out, random)
    one_pass = pack(training, tokens)
    checked = pack(held_out, tokens) or one_pass[:_CHECKED_BATCHES]
    steps = options.steps or max(_PASSES * len(one_pass), _FEWEST_STEPS)

    shape = source.checkpoint.shape
    log.info("Loading %s: %d layers of width %d", source.name, shape.layers, shape.width)
    backend = _choose_backend(shape, device, format)
    log.info("Chat template: %s", template.name)
    log.info("Samples: %d to learn from, %d held out. Steps to a pass: %d", len(training), len(held_out), len(one_pass))
    if source.checkpoint.state is not None:
        log.warning("Tuning starts from zeros: the new state is used in place of the one merged into %s.", source.name)
    keep = partial(write_tuned_state, output, base=BaseModelRecord.of(source.name, source.checkpoint))
    try:
        with backend.current():
            objective = Objective(load_network(source.checkpoint, backend))
            batches = shuffled_batches(training, tokens, random)
            yield Trainer(objective, batches, checked, steps, options.learning_rate, keep), bool(held_out)
    except torch.OutOfMemoryError:
        raise LoadError(f"{device} ran out of memory: lower --batch-tokens, or choose a smaller model.") from None


def _choose_backend(shape: ModelShape, device: torch.device, format: Format) -> Backend:
    # A backward pass multiplies by the transposed weights, which is slow in fp16 on a CPU.
    backend = choose_backend(shape, device, FLOAT32 if device.type == "cpu" else format, torch.float32)
    weights, free = backend.format.weight_bytes(shape), free_memory(device)
    if weights > free:
        raise LoadError(
            f"Not enough memory on {device}: the weights take {weights / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. "
            "Choose a smaller model, or free some memory."
        )
    return backend
