"""RWKV-7 as llama.cpp stores it: the architecture's metadata, its tensors' names and shapes, and its vocabulary."""

import codecs
import logging
import math
from pathlib import Path

import torch
from gguf import TokenType
from torch import Tensor

from rwkv7.weights import layouts
from rwkv7.weights.byte_level import missing_bytes
from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.errors import LoadError, damaged
from rwkv7.weights.folder import split_model
from rwkv7.weights.gguf_file import GgufFile
from rwkv7.weights.grouped_format import Grouped
from rwkv7.weights.schema import large_matrices, tensor_shapes, validate
from rwkv7.weights.tokenizer import ByteTokenizer, Tokenizer
from rwkv7.weights.world import WorldTokenizer

log = logging.getLogger(__name__)

# Applied in order, these turn a GGUF name into the original one.
_RENAMES = (
    (r"^token_embd\.", "emb."),
    (r"^token_embd_norm\.", "blocks.0.ln0."),
    (r"^output\.", "head."),
    (r"^output_norm\.", "ln_out."),
    (r"^blk\.", "blocks."),
    (r"\.attn_norm\.", ".ln1."),
    (r"\.attn_norm_2\.", ".ln2."),
    (r"\.time_mix_ln\.", ".att.ln_x."),
    (r"\.time_mix_lerp_fused\.weight$", ".att.x_x"),
    (r"\.time_mix_([wavg][012]|k_k|k_a|r_k)\.weight$", r".att.\1"),
    (r"\.time_mix_", ".att."),
    (r"\.channel_mix_lerp_k\.weight$", ".ffn.x_k"),
    (r"\.channel_mix_", ".ffn."),
)
_TEXT_TYPES = (TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.BYTE)


class GgufCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = file = GgufFile(path)
        _check_architecture(file)
        self._head_size = file.get("rwkv7.wkv.head_size", int)
        self._stored_names: dict[str, str] = {}
        placeholders: dict[str, Tensor] = {}
        for stored_name, stored in file.tensors.items():
            parts = self._in_original_layout(stored_name, torch.empty(stored.shape, device="meta"))
            self._stored_names |= dict.fromkeys(parts, stored_name)
            placeholders |= parts
        shape, _ = validate(placeholders, str(path))
        super().__init__(shape, self._read_dense)
        self._sizes = tensor_shapes(shape)
        self.title = file.get("general.name", str) or ""
        self._matrices = {name: file.tensors[self._stored_names[name]] for name in large_matrices(shape)}
        self.layouts = {name: stored.layout for name, stored in self._matrices.items() if stored.layout}
        widened = {stored.type.name for stored in self._matrices.values() if stored.is_widened}
        if widened:
            log.warning(
                "%s holds %s weights, which are widened to eight bits and so take more memory than the file. "
                "Q4_K_M, Q5_K_M, Q6_K and Q8_0 files keep their size.",
                path.name,
                " and ".join(sorted(widened)),
            )

    def grouped(self, name: str) -> Grouped:
        matrix = self._matrices[name].grouped()
        self._report_progress(math.prod(matrix.shape))
        return matrix

    def tokenizer(self) -> Tokenizer | None:
        path, kind = self.path, self._file.get("tokenizer.ggml.model", str)
        if kind in (None, "none", "no_vocab"):
            return None
        if kind != "rwkv":
            raise LoadError(f"{path} has a vocabulary of the kind {kind!r}; give --tokenizer its tokenizer.json.")
        pieces = _read_pieces(self._file)
        if len(pieces) > self.shape.vocab:
            raise damaged(path, f"it has {len(pieces):,} tokens, but embeddings for {self.shape.vocab:,}")
        if pieces == ByteTokenizer().pieces:
            return ByteTokenizer()
        if missing := missing_bytes(pieces):
            raise LoadError(f"{path} has no token for byte {missing[0]:#04x}; give --tokenizer the right vocabulary.")
        return WorldTokenizer(pieces)

    def _read_dense(self, name: str) -> Tensor:
        stored_name = self._stored_names[name]
        tensor = self._in_original_layout(stored_name, self._file.tensors[stored_name].dense())[name]
        return tensor.view(self._sizes[name])  # vectors become flat

    def _in_original_layout(self, stored_name: str, tensor: Tensor) -> dict[str, Tensor]:
        name = layouts.renamed(stored_name, _RENAMES)
        if name.endswith(".r_k"):
            if not self._head_size or self._head_size < 0 or tensor.numel() % self._head_size:
                raise damaged(self.path, f"its rwkv7.wkv.head_size is {self._head_size}")
            tensor = tensor.view(-1, self._head_size)
        return layouts.transpose_low_rank(layouts.split_mixes({name: tensor}))


def _check_architecture(file: GgufFile) -> None:
    if (file.get("split.count", int) or 1) > 1:
        raise split_model(str(file.path))
    if file.get("general.type", str) == "adapter":
        raise LoadError(f"{file.path} is a LoRA adapter, not a model; merge it into its base model first.")
    architecture = file.get("general.architecture", str)
    if architecture != "rwkv7":
        what = f"a model of the architecture {architecture!r}" if architecture else "no model"
        raise LoadError(f"{file.path} holds {what}; only RWKV-7 runs here, so use a GGUF file of 'rwkv7'.")
    epsilon = file.get("rwkv7.attention.layer_norm_epsilon", float)
    if epsilon is not None and not math.isclose(epsilon, 1e-5, rel_tol=1e-3):
        raise LoadError(
            f"{file.path} sets layer_norm_epsilon to {epsilon:g}, which is a variant of RWKV-7 that is not supported; "
            "use a standard one."
        )


def _read_pieces(file: GgufFile) -> list[bytes]:
    """The bytes of each id, up to the last that has any. Tokens are stored as the inside of Python's `repr`."""
    tokens = file.get("tokenizer.ggml.tokens", list) or []
    types = file.get("tokenizer.ggml.token_type", list) or [TokenType.NORMAL] * len(tokens)
    try:
        pairs = list(zip(tokens, types, strict=True))[1:]  # id 0 ends a text, whatever it is called
        pieces = [b"", *(_unescape(token) if kind in _TEXT_TYPES else b"" for token, kind in pairs)]
    except (ValueError, AttributeError) as error:
        raise damaged(file.path, "its vocabulary cannot be read") from error
    while pieces and not pieces[-1]:
        pieces.pop()
    return pieces


def _unescape(token: str) -> bytes:
    return codecs.decode(token.encode(), "unicode_escape").encode("latin-1")
