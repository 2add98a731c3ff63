"""Compile every tiling that a product with quantised weights can get on an RTX card, and print its shared memory.

    python compile_tilings.py CAPABILITY SHARED_MEMORY

A tiling depends on the card's number of SMs and on the model's width, so one model on one card meets only a few.
"""

import json
import sys
from itertools import product

import torch
from compile_for import compile_instead_of_launching

from rwkv7.kernels.gpu import Gpu
from rwkv7.kernels.matmul.split_k import SplitKScratch
from rwkv7.kernels.quant.eight_bit import FP8, Quantized
from rwkv7.kernels.quant.matmul import accumulate_quantized
from rwkv7.kernels.quant.tilings import choose_tiling
from rwkv7.model.formats.eight_bit import EightBitMatrix
from rwkv7.model.formats.grouped import GroupedMatrix
from rwkv7.weights.grouped_format import EIGHT_BITS, FIVE_BITS, FOUR_BITS, SIX_BITS, GroupLayout

META, WIDTH = torch.device("meta"), 2048
LAYOUTS = {
    "Q4_0": GroupLayout(4),
    "Q4_K": FOUR_BITS,
    "Q5_0": GroupLayout(5),
    "Q5_K": FIVE_BITS,
    "Q6_K": SIX_BITS,
    "Q8_0": EIGHT_BITS,
}


def weights(capability):
    def eight_bit(dtype):
        return Quantized(torch.empty(WIDTH, WIDTH, dtype=dtype, device=META), torch.empty(WIDTH, 1, device=META))

    if capability >= 89:
        yield "fp8", eight_bit(FP8)
    matrices = {"int8": EightBitMatrix(eight_bit(torch.int8))}
    for name, layout in LAYOUTS.items():
        matrices[name] = GroupedMatrix.from_numpy(layout.empty(WIDTH, WIDTH), layout, META).for_triton()
    for name, matrix in matrices.items():
        yield name, matrix.stored
        yield f"input-major {name}", matrix.input_major().stored


def longest_pipelines(weight, gpus):
    """For each size of tile, its tiling with the most stages, and a GPU and a number of rows that get it."""
    cases = [
        (choose_tiling(gpu, rows, torch.float16, weight, WIDTH, accumulates=True)[0], gpu, rows)
        for gpu, rows in product(gpus, (16, 32, 64, 128, 256, 384, 512))
    ]
    cases.sort(key=lambda case: case[0].stages)
    return {case[0]._replace(stages=0): case for case in cases}.values()


if __name__ == "__main__":
    capability, shared_memory = int(sys.argv[1]), int(sys.argv[2])
    gpus = [Gpu(sm_count, shared_memory, has_hopper_features=capability >= 90) for sm_count in range(16, 300, 2)]
    kernels, scratch = compile_instead_of_launching(capability), SplitKScratch.allocate(WIDTH, META)
    needed = {}
    for name, weight in weights(capability):
        for tiling, gpu, rows in longest_pipelines(weight, gpus):
            x = torch.empty(rows, WIDTH, dtype=torch.float16, device=META)
            accumulate_quantized(gpu, scratch, x, weight, x)
            needed[f"{name}, {tiling}"] = kernels.pop().metadata.shared
    print(json.dumps(needed))
