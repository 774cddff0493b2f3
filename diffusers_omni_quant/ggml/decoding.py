"""Turns packed rows into a dense matrix."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ..kernels.rotation import rotated
from ..kernels.rows import rounded
from ..kernels.runtime import Operation
from .block_format import BlockFormat
from .decode_kernel import launch
from .formats import format_named

# Weights per step of the torch decoders: a CPU wants them in cache, an accelerator wants few launches.
CPU_CHUNK = 2**19
ACCELERATOR_CHUNK = 2**23

_CHECKED_ROWS = 16
_checked: set[tuple[str, torch.device]] = set()


def _allocate(packed: torch.Tensor, layout: BlockFormat, dtype: torch.dtype) -> torch.Tensor:
    if packed.dtype != torch.uint8 or packed.ndim != 2 or packed.shape[1] % layout.block_bytes:
        raise ValueError(
            f"Packed {layout.name} data is a uint8 matrix whose rows are whole blocks of {layout.block_bytes} bytes, "
            f"not {packed.dtype} of shape {tuple(packed.shape)}."
        )
    rows, row_bytes = packed.shape
    return packed.new_empty((rows, row_bytes // layout.block_bytes * layout.block_size), dtype=dtype)


def _allocate_operand(
    packed: torch.Tensor, layout: BlockFormat, row_scale: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    if row_scale.dtype != torch.float32 or row_scale.shape != packed.shape[:1]:
        raise ValueError(
            f"Expected one float32 scale for each of {len(packed)} rows, "
            f"not {row_scale.dtype} of shape {tuple(row_scale.shape)}."
        )
    return _allocate(packed, layout, dtype)


def _chunks(packed: torch.Tensor, layout: BlockFormat, out: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    """A few rows at a time, with their float32 values. Nothing for an empty, meta or fake `out`."""
    if out.untyped_storage().device.type == "meta" or out.numel() == 0:
        return
    step = max(1, (CPU_CHUNK if out.is_cpu else ACCELERATOR_CHUNK) // out.shape[1])
    for start in range(0, len(out), step):
        rows = slice(start, start + step)
        yield rows, layout.decode(packed[rows].reshape(-1, layout.block_bytes)).reshape(-1, out.shape[1])


def _decode_reference(packed: torch.Tensor, ggml_type: str, dtype: torch.dtype) -> torch.Tensor:
    """uint8 `[rows, row_bytes]` to `[rows, columns]`: GGML's float32 values, rounded once to `dtype`."""
    layout = format_named(ggml_type)
    out = _allocate(packed, layout, dtype)
    for rows, values in _chunks(packed, layout, out):
        out[rows] = values
    return out


def _decode_to_operand_reference(
    packed: torch.Tensor, ggml_type: str, row_scale: torch.Tensor, dtype: torch.dtype, rotation: int
) -> torch.Tensor:
    """uint8 `[rows, row_bytes]` to E4M3 or INT8 `[rows, columns]`, which times `row_scale` gives the rotated rows."""
    layout = format_named(ggml_type)
    out = _allocate_operand(packed, layout, row_scale, dtype)
    for rows, values in _chunks(packed, layout, out):
        out[rows] = rounded(rotated(values, rotation), row_scale[rows, None], dtype)
    return out


def _decode_kernel(packed: torch.Tensor, ggml_type: str, dtype: torch.dtype) -> torch.Tensor:
    layout = format_named(ggml_type)
    if layout.decode_run is None:
        return _decode_reference(packed, ggml_type, dtype)
    return launch(packed, layout, _allocate(packed, layout, dtype))


def _decode_to_operand_kernel(
    packed: torch.Tensor, ggml_type: str, row_scale: torch.Tensor, dtype: torch.dtype, rotation: int
) -> torch.Tensor:
    layout = format_named(ggml_type)
    if layout.decode_run is None:
        return _decode_to_operand_reference(packed, ggml_type, row_scale, dtype, rotation)
    out = launch(packed, layout, _allocate_operand(packed, layout, row_scale, dtype), row_scale, rotation)
    if dtype.is_floating_point and (ggml_type, out.device) not in _checked and out.numel():
        first = slice(_CHECKED_ROWS)
        _check_first_rows(
            out, _decode_to_operand_reference(packed[first], ggml_type, row_scale[first], dtype, rotation)
        )
        _checked.add((ggml_type, out.device))
    return out


def _check_first_rows(out: torch.Tensor, expected: torch.Tensor) -> None:
    """ptxas is known to miscompile some FP8 conversions. Raising here makes the torch decoder take over."""
    agreeing = torch.isclose(out[: len(expected)].float(), expected.float(), rtol=0, atol=0, equal_nan=True)
    if agreeing.float().mean() < 0.95:  # A GPU may round a few near-ties the other way.
        raise RuntimeError("its output differs from the torch decoder's")


decode = Operation("ggml_decode", _decode_reference, _decode_kernel, by_type=True)
decode_to_operand = Operation("ggml_operand", _decode_to_operand_reference, _decode_to_operand_kernel, by_type=True)


def decode_obstacle(ggml_type: str, device: torch.device | str, to_operand: bool = False) -> str | None:
    """Why the torch decoder runs for this type on `device`, or None if a Triton kernel does."""
    if obstacle := (decode_to_operand if to_operand else decode).obstacle(torch.device(device), ggml_type):
        return obstacle
    return f"no Triton decoder for {ggml_type}" if format_named(ggml_type).decode_run is None else None


def has_finite_scales(packed: torch.Tensor, ggml_type: str) -> torch.Tensor:
    layout = format_named(ggml_type)
    if layout.halves is None:
        step = max(1, (CPU_CHUNK if packed.is_cpu else ACCELERATOR_CHUNK) // max(1, packed.shape[1]))
        flags = [decode(rows, ggml_type, torch.float32).isfinite().all() for rows in packed.split(step)]
    else:
        blocks = packed.reshape(-1, layout.block_bytes)
        # A float16 is infinite or NaN if the five exponent bits of its second byte are set.
        flags = [(blocks[:, start + 1] & 0x7C).ne(0x7C).all() for start in layout.halves]
    return torch.stack(flags).all()
