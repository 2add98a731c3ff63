"""The matrix product of the reference implementations."""

import torch

from rwkv7.kernels.quant.operand import Weight

_MOST_HALF_ROWS = 3  # up to here, a pass over fp16 weights for each row beats converting them once
BLOCK = 2**22  # weights converted at a time, which bounds the memory and lets the allocator reuse it


def multiply(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return x @ weightᵀ as fp32, summed in fp32. x: (rows, inputs); weight: (outputs, inputs), of any dtype."""
    if weight.dtype == torch.float32:
        return _multiply_fp32(x.float(), weight)
    if x.is_cuda and x.dtype == torch.float16:
        if weight.dtype == torch.float16:
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        return torch.cat([multiply(x, block.half()) for block in _blocks(weight)], 1)
    if x.is_cpu and weight.dtype == torch.float16 and len(x) <= _MOST_HALF_ROWS:
        return torch.stack([weight.mv(row) for row in x.half()]).float()
    x = x.float()
    products = [_multiply_fp32(x, block.float()) for block in _blocks(weight)]
    return products[0] if len(products) == 1 else torch.cat(products, 1)


def block_rows(weight: Weight) -> int:
    """Return how many of its rows to convert at a time."""
    return max(BLOCK // weight.shape[1], 1)


def _blocks(weight: torch.Tensor) -> list[torch.Tensor]:
    return list(weight.split(block_rows(weight)))


def _multiply_fp32(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    # Given a slice of columns, oneDNN falls back to its reference loop, which is a thousand times slower.
    suited = x.is_cpu and (weight.is_contiguous() or weight.T.is_contiguous())
    if suited and torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available():
        # oneDNN, as torch.compile calls it. `@` goes to MKL, which is less than half as fast on AMD processors.
        product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        return product
    return x @ weight.T
