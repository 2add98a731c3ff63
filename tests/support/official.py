"""The official `rwkv` package, as the judge of whole models."""

import os

import torch


def official_model(path):
    """Load a .pth file in fp32 on the CPU."""
    os.environ.update(RWKV_V7_ON="1", RWKV_JIT_ON="0", RWKV_CUDA_ON="0")
    # Importing it switches autograd off and TF32 on for the whole process.
    tf32 = torch.backends.cuda.matmul.allow_tf32
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        from rwkv.model import RWKV

        model = RWKV(model=str(path).removesuffix(".pth"), strategy="cpu fp32")
    torch.backends.cuda.matmul.allow_tf32 = tf32
    return model
