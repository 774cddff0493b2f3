"""Moves bit fields in and out of blocks, in torch. Every tensor here has one block per row."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import torch


def reinterpret(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # `view` needs alignment, which `contiguous` does not restore for a single block.
    return data.clone(memory_format=torch.contiguous_format).view(dtype)


def read_half(data: torch.Tensor) -> torch.Tensor:
    return reinterpret(data, torch.float16).float()


def write_half(values: torch.Tensor) -> torch.Tensor:
    return reinterpret(values.half(), torch.uint8)


def unpack(data: torch.Tensor, bits: int, stride: int = 1, fields: int | None = None) -> torch.Tensor:
    """Split each integer into `fields` values of `bits` bits; by default, as many as fill a byte.

    GGML lays fields out for SIMD: `stride` adjacent integers give their lowest fields first, then their next ones.
    """
    shifts = torch.arange(0, (fields or 8 // bits) * bits, bits, dtype=data.dtype, device=data.device)
    return (data.unflatten(1, (-1, 1, stride)) >> shifts[:, None]).bitwise_and_(2**bits - 1).flatten(1)


def pack(values: torch.Tensor, bits: int, stride: int = 1) -> torch.Tensor:
    """The inverse of `unpack` for bytes. Keeps the low `bits` bits of each value."""
    fields = (values & (2**bits - 1)).unflatten(1, (-1, 8 // bits, stride)).unbind(2)
    packed = fields[0]
    for index, field in enumerate(fields[1:], start=1):
        packed = packed.add(field, alpha=1 << (index * bits))
    return packed.flatten(1)


def centered(codes: torch.Tensor, zero: int) -> torch.Tensor:
    """The signed values of uint8 codes in which `zero` stands for 0."""
    return (codes - zero).view(torch.int8)


def unsigned(values: torch.Tensor, zero: int = 0) -> torch.Tensor:
    """The inverse of `centered`."""
    return values.view(torch.uint8) + zero


def scale_groups(values: torch.Tensor, scales: torch.Tensor, minimums: torch.Tensor | None = None) -> torch.Tensor:
    """`values * scales - minimums` in float32, where each scale serves an equal run of values."""
    groups = values.float().unflatten(1, (scales.shape[1], -1)) * scales[..., None]
    return (groups if minimums is None else groups.sub_(minimums[..., None])).flatten(1)


@functools.cache
def table_on(device: torch.device, make: Callable[[], np.ndarray]) -> torch.Tensor:
    return torch.tensor(make(), device=device)


def look_up(make_table: Callable[[], np.ndarray], indices: torch.Tensor) -> torch.Tensor:
    """The table's entries for `indices`, end to end."""
    entries = table_on(indices.device, make_table).index_select(0, indices.flatten().int())
    return entries.view(len(indices), -1)
