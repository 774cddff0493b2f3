"""What the loader asks of a quantization method."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import nn

from ..checkpoints.stored import Stored
from ..layers import PackedWeight
from ..plan import LayerPlan

# Weights per step, which bounds the temporaries of a load. A GPU wants few launches.
_CPU_STEP, _GPU_STEP = 2**18, 2**24


class Backend(Protocol):
    @property
    def fp8_matmul(self) -> bool:
        """Whether the user wants activations quantized too."""

    @property
    def forced(self) -> Sequence[str]:
        """Layer patterns to quantize even if they are skipped by default."""

    def choose(self, name: str, published_name: str, linear: nn.Linear) -> LayerPlan:
        """The format for a dense layer that is to be quantized, given its name here and in published files."""

    def build(self, dense: nn.Module, plan: LayerPlan) -> PackedWeight:
        """The layer that replaces `dense`, with its payload on the meta device."""

    def payload(self, layer: PackedWeight, weight: Stored) -> dict[str, torch.Tensor]:
        """The layer's parameters by name, from a weight that is dense or already in its format."""


def work_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def map_rows(weight: Stored, convert: Callable[[torch.Tensor], Sequence[torch.Tensor]]) -> list[torch.Tensor]:
    """Apply `convert` to a few rows at a time on the work device, and gather its outputs there."""
    device = work_device()
    outputs: list[torch.Tensor] = []
    # A step's temporaries take up to 32 bytes a weight, so a sixteenth of the tensor keeps them below its own size.
    step = _CPU_STEP if device.type == "cpu" else min(_GPU_STEP, max(4 * _CPU_STEP, math.prod(weight.shape) // 16))
    for start, stop in weight.row_ranges(step):
        pieces = convert(weight.read_rows(start, stop).to(device))
        outputs = outputs or [piece.new_empty((weight.rows, *piece.shape[1:])) for piece in pieces]
        for output, piece in zip(outputs, pieces, strict=True):
            output[start:stop] = piece
    return outputs
