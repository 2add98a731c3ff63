"""The official `rwkv` package, as the judge of whole models: in fp32 on the CPU, with nothing compiled."""

import os

from rwkv7.bench import official


def official_model(path, strategy="cpu fp32"):
    os.environ.update(RWKV_JIT_ON="0", RWKV_CUDA_ON="0")
    return official.official_model(path, strategy)
