"""A drafter's weights on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rwkv7.kernels.attention.rotary import Rotary
from rwkv7.kernels.norm.layer_norm import Norm
from rwkv7.kernels.norm.token_shift import TokenShift
from rwkv7.model.backends.base import Backend
from rwkv7.model.formats.base import Format, Linear, Matrix
from rwkv7.model.formats.choice import QUANTIZED_FORMATS
from rwkv7.model.formats.grouped import GroupedMatrix
from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.drafter import DrafterSource


@dataclass(frozen=True)
class DrafterWeights:
    final_norm: Norm  # the model's
    hidden_norm: Norm  # of the model's last hidden state
    residual_norms: tuple[Norm, ...]
    fusion: Linear  # of those features, side by side
    output_norm: Norm
    deeper_norm: Norm  # of the last output, where it stands in for the features
    token_norm: Norm
    input: Linear  # of the past and the token, side by side
    depths: Tensor  # (depths, width)
    input_norm: Norm
    attention_norm: Norm
    qkvg: Linear  # queries, keys, values and gates
    rotary: Rotary
    attention_output: Linear
    shift: TokenShift
    key: Linear
    value: Linear
    head: Linear  # the model's rows for `vocabulary`
    vocabulary: Tensor

    @classmethod
    def load(
        cls, source: DrafterSource, model: Checkpoint, backend: Backend, arrange: Callable[[Matrix, bool], Linear]
    ) -> Self:
        """`arrange` gives a matrix the layout of the products. Its second argument says if the inputs are sparse."""
        config, shape, format = source.config, source.shape, drafter_format(backend)

        def vector(tensor: Tensor) -> Tensor:
            return tensor.to(backend.device, backend.activation_dtype, copy=True)

        def norm(name: str, read: Callable[[str], Tensor] = source.tensor) -> Norm:
            return Norm(vector(read(f"{name}.weight")), vector(read(f"{name}.bias")))

        def matrix(weight: Tensor, sparse: bool = False) -> Linear:
            dense = weight.to(backend.device, format.dense_dtype, copy=True, memory_format=torch.contiguous_format)
            return arrange(format.matrix(dense), sparse)

        head_norms = [source.tensor("attn.q_norm.weight")] * shape.heads
        head_norms += [source.tensor("attn.k_norm.weight")] * shape.key_heads
        return cls(
            final_norm=norm("ln_out", model.tensor),
            hidden_norm=norm("lh"),
            residual_norms=tuple(norm(f"lf.{index}") for index in range(len(config.taps))),
            fusion=matrix(source.tensor("fproj.weight")),
            output_norm=norm("lo"),
            deeper_norm=norm("lhd"),
            token_norm=norm("le"),
            input=matrix(source.tensor("proj.weight")),
            depths=vector(source.tensor("dep")),
            input_norm=norm("blk.ln0"),
            attention_norm=norm("blk.ln1"),
            qkvg=matrix(torch.cat([source.tensor(f"attn.{name}.weight") for name in "qkvg"])),
            rotary=Rotary.of(vector(torch.stack(head_norms)), config.rotated, config.rotary_theta, config.rms_epsilon),
            attention_output=matrix(source.tensor("attn.o.weight")),
            shift=TokenShift(norm("blk.ln2"), vector(source.tensor("blk.ffn.x_k")).view(1, -1)),
            key=matrix(source.tensor("blk.ffn.key.weight")),
            value=matrix(source.tensor("blk.ffn.value.weight"), sparse=True),
            head=matrix(_head_rows(model, source.vocabulary)),
            vocabulary=source.vocabulary.to(backend.device, torch.int32),
        )


def drafter_format(backend: Backend) -> Format:
    """Return int8 beside a quantised model, so that drafting keeps about its share of a round's time and memory."""
    return QUANTIZED_FORMATS["int8"] if backend.format.is_quantized else backend.format


def _head_rows(model: Checkpoint, tokens: Tensor) -> Tensor:
    name = "head.weight"
    if layout := model.layouts.get(name):  # all of it would take a gigabyte in fp32
        return GroupedMatrix.from_numpy(model.grouped(name), layout, tokens.device).rows(tokens).dequantize()
    return model.tensor(name)[tokens]
