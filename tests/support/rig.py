"""What the kernel tests share. Kernels run on the GPU if there is one, and else in Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rwkv7.kernels.batch import Capacity, pack
from rwkv7.kernels.gpu import Gpu
from rwkv7.kernels.language import HAS_TRITON
from rwkv7.kernels.quant.eight_bit import Quantized
from rwkv7.kernels.sequence_feed import Feed
from rwkv7.model.formats.dense import DenseMatrix
from rwkv7.model.formats.eight_bit import EightBitMatrix

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
HAS_FP8 = not ON_GPU or torch.cuda.get_device_capability() >= (8, 9)  # the interpreter has it too
GPU = Gpu.of(DEVICE) if ON_GPU else Gpu(sm_count=8, shared_memory=99 * 1024, has_hopper_features=False)
# What an RTX 30, 40 or 50 GPU offers, whichever GPU this is.
MODEST_GPU = replace(GPU, shared_memory=99 * 1024, has_hopper_features=False)
GPUS = list(dict.fromkeys([GPU, MODEST_GPU]))

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")


def normal(*shape, std=1.0, dtype=torch.float16):
    return (torch.randn(shape) * std).to(DEVICE, dtype)


def poisoned(*shape, dtype=torch.float16):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def error(actual, expected):
    """‖actual − expected‖ / ‖expected‖. NaN compares as too large."""
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return float((actual - expected).norm() / expected.norm())


def identical(a, b):
    """Bit for bit, NaN included."""
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def as_matrix(weight):
    return EightBitMatrix(weight) if isinstance(weight, Quantized) else DenseMatrix(weight)


def project_reference(inputs, projection, out):
    """The reference backend's product, from a kernel's arguments."""
    as_matrix(projection.weight).multiply_parts(inputs.float(), projection.parts, out)


def accumulate_reference(inputs, weight, x):
    x += as_matrix(weight).multiply(inputs.float())


def make_batch(lengths, slots, positions=None, padding=0):
    """Returns the batch, with `padding` spare entries in each table, and each sequence's rows."""
    positions = positions or [0] * len(lengths)
    feeds = [Feed(slot, at, [0] * length) for slot, at, length in zip(slots, positions, lengths, strict=True)]
    capacity = Capacity(*(size + padding for size in Capacity.needed_for(feeds)))
    buffer = np.empty(capacity.size, np.int32)
    ends = pack(feeds, capacity, buffer)
    rows = [slice(end + 1 - length, end + 1) for end, length in zip(ends, lengths, strict=True)]
    return capacity.view(torch.from_numpy(buffer).to(DEVICE)), rows
