"""Load eight layers of 0.4B in int8 on the CPU, and print the memory that took as a multiple of the plan's figure."""

from dataclasses import replace

import psutil
import torch

from rwkv7.model.backends.choice import choose_backend
from rwkv7.model.formats.choice import QUANTIZED_FORMATS
from rwkv7.model.loader import load_network
from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.releases import SIZES
from rwkv7.weights.schema import tensor_shapes

if __name__ == "__main__":
    shape = replace(SIZES["0.4B"], layers=8, vocab=8192)
    sizes = tensor_shapes(shape)
    backend = choose_backend(shape, torch.device("cpu"), QUANTIZED_FORMATS["int8"])
    before = psutil.Process().memory_info()
    network = load_network(Checkpoint(shape, lambda name: torch.ones(sizes[name], dtype=torch.bfloat16)), backend)
    after = psutil.Process().memory_info()
    print((after.rss - after.shared - before.rss + before.shared) / backend.format.weight_bytes(shape))
