"""The Triton products that all quantised matrices share."""

import math

from torch import Tensor

from rwkv7.kernels.matmul.stacked_weights import Projection, ProjectionPart
from rwkv7.kernels.quant.dequantize import dequantize, pays_to_dequantize
from rwkv7.kernels.quant.eight_bit import Quantized
from rwkv7.kernels.quant.matmul import accumulate_quantized, project_quantized
from rwkv7.kernels.quant.planes import Planes
from rwkv7.model.formats.base import LaunchContext, Matrix
from rwkv7.model.formats.dense import DenseMatrix


class QuantizedMatrix(Matrix):
    """Its weights are converted within a product or, for many rows of fp16, before it."""

    stored: Quantized | Planes

    def project(
        self,
        context: LaunchContext,
        inputs: Tensor | Quantized,
        parts: tuple[ProjectionPart, ...],
        out: Tensor | Quantized,
    ) -> None:
        if self._is_faster_dense(context, inputs):
            DenseMatrix(dequantize(self.stored, context.converted)).project(context, inputs, parts, out)
        else:
            project_quantized(context.gpu, inputs, Projection(self.stored, parts), out)

    def accumulate(self, context: LaunchContext, inputs: Tensor | Quantized, x: Tensor) -> None:
        if self._is_faster_dense(context, inputs):
            DenseMatrix(dequantize(self.stored, context.converted)).accumulate(context, inputs, x)
        else:
            accumulate_quantized(context.gpu, context.split_k, inputs, self.stored, x)

    def _is_faster_dense(self, context: LaunchContext, inputs: Tensor | Quantized) -> bool:
        pays = isinstance(inputs, Tensor) and pays_to_dequantize(self.stored, inputs.shape[-2])
        return pays and math.prod(self.stored.shape) <= len(context.converted)
