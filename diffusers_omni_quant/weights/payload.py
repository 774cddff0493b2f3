"""Makes a layer's payload from a stored weight, a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from ..common.cpu_memory import return_freed_memory
from ..common.errors import InputError
from ..formats import FORMATS, Payload
from ..kernels.rows import UNQUANTIZED, RowCode
from .checkpoints.stored import Stored

# Weights per step, which bounds the temporaries of a load. A GPU wants few launches.
_CPU_STEP, _GPU_STEP = 2**17, 2**24


def work_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _map_rows(weight: Stored, convert: Callable[[torch.Tensor], Sequence[torch.Tensor | None]]) -> list[torch.Tensor]:
    """Apply `convert` to a few rows at a time on the work device, and gather there the tensors that it gives."""
    device = work_device()
    outputs: list[torch.Tensor] = []
    # A step's temporaries take up to 32 bytes a weight, so a sixteenth of the tensor keeps them below its own size.
    step = _CPU_STEP if device.type == "cpu" else min(_GPU_STEP, max(4 * _CPU_STEP, math.prod(weight.shape) // 16))
    for start, stop in weight.row_ranges(step):
        pieces = [piece for piece in convert(weight.read_rows(start, stop).to(device)) if piece is not None]
        outputs = outputs or [piece.new_empty((weight.rows, *piece.shape[1:])) for piece in pieces]
        for output, piece in zip(outputs, pieces, strict=True):
            output[start:stop] = piece
    return_freed_memory()
    return outputs


def make_payload(weight: Stored, format_name: str, code: RowCode = UNQUANTIZED) -> Payload:
    """From a weight that is dense or in that format already, for a product that takes `code`."""
    format = FORMATS[format_name]
    payload = weight.payload(0, weight.rows) if weight.packed else Payload(*_map_rows(weight, format.encode))
    if not format.is_finite(payload):
        raise InputError(f"it has {'scales' if weight.packed else 'values'} that are not finite")
    if payload.scale is not None or not format.has_scale(weight.shape[1], code):
        return payload
    packed = Stored(format_name, weight.shape, lambda start, stop: payload.qweight[start:stop])
    return Payload(payload.qweight, *_map_rows(packed, lambda rows: [format.operand_scale(rows, code)]))
