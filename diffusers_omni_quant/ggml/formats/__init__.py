"""The registry of block types. Each module holds a few related types: their layout, decoders and encoder."""

import math

import torch

from ..block_format import BlockFormat
from . import fp4, grids, k_affine, k_symmetric, nonlinear, simple, ternary

FORMATS: dict[str, BlockFormat] = {
    layout.name: layout
    for module in (simple, k_affine, k_symmetric, nonlinear, grids, ternary, fp4)
    for layout in module.FORMATS
}

FLOAT_TYPES: dict[str, torch.dtype] = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F64": torch.float64,
}
INTEGER_TYPES = {"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}


def format_named(ggml_type: str) -> BlockFormat:
    if ggml_type not in FORMATS:
        raise ValueError(f"{ggml_type!r} is not a GGML block type. Choose from {', '.join(FORMATS)}.")
    return FORMATS[ggml_type]


def row_bytes(ggml_type: str, columns: int) -> int:
    """The size of one stored row, for block and plain types alike."""
    if dtype := FLOAT_TYPES.get(ggml_type) or INTEGER_TYPES.get(ggml_type):
        return columns * dtype.itemsize
    layout = format_named(ggml_type)
    if columns % layout.block_size:
        raise ValueError(f"Rows of {columns} weights do not divide into {ggml_type} blocks of {layout.block_size}.")
    return columns // layout.block_size * layout.block_bytes


def tensor_bytes(ggml_type: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape[:-1]) * row_bytes(ggml_type, shape[-1] if shape else 1)
