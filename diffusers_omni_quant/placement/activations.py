"""Estimates what a call needs on the GPU besides the weights. One that falls short is raised, and the call repeated."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..formats import FORMATS
from ..layers import QuantizedLinear
from .roles import Role

# A typical call: 1024x1024 with a long prompt, or five seconds of 480p.
PICTURE_TOKENS, VIDEO_TOKENS, PROMPT_TOKENS, PIXELS = 4608, 33_000, 512, 1024**2

_STREAM_COPIES = 7  # Tensors as wide as the hidden states that a block holds at once.
_FEATURE_MAPS = 10  # The same for a VAE's finest level.
_BACKWARD_COPIES = 5  # Of a block's activations: what it saves, their gradients, and float32 adapters' own.
_SLACK = 1.1  # The allocator's, between its blocks.


def _operand_bytes(layer: nn.Module, itemsize: int) -> int:
    """The weight that a product decodes for itself."""
    if not isinstance(layer, QuantizedLinear) or FORMATS[layer.format].is_operand(layer.in_features, layer.code):
        return 0
    return math.prod(layer.weight_shape) * (itemsize if layer.code.dtype is None else 1)


def _is_for_video(config: dict[str, Any]) -> bool:
    patch = config.get("patch_size")
    return "patch_size_t" in config or (isinstance(patch, Sequence) and len(patch) == 3)


class Estimate:
    """A fixed amount, and an amount for each token or, in a VAE, each pixel."""

    def __init__(self, model: nn.Module, role: Role) -> None:
        config = dict(vars(model).get("_internal_dict", {}))
        floats = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
        itemsize = min((dtype.itemsize for dtype in floats), default=2)
        self.role, self.fixed = role, max((_operand_bytes(layer, itemsize) for layer in model.modules()), default=0)
        if role is Role.VAE:
            levels = config.get("block_out_channels") or [config.get("base_dim") or 128] * 4
            self.scale = config.get("scale_factor_spatial") or 2 ** (len(levels) - 1)
            self.each, self.typical = _FEATURE_MAPS * min(levels) * itemsize, PIXELS
            self._of_block, self._state, self._largest_layer = self.each, 0, 0
            return
        layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)] or [
            nn.Linear(1, 1, device="meta")
        ]
        width = statistics.median_low(layer.in_features for layer in layers)
        widest = max(layer.out_features + layer.in_features // 2 for layer in layers)
        # An encoder keeps the hidden states of all its layers, each of which has about seven linear ones.
        copies = _STREAM_COPIES + (len(layers) // 7 if role is Role.ENCODER else 0)
        self.each, self._state = (widest + copies * width) * itemsize, width * itemsize
        self._of_block = (widest + _STREAM_COPIES * width) * itemsize
        self._largest_layer = max(layer.in_features * layer.out_features for layer in layers) * itemsize
        self.typical = (
            PROMPT_TOKENS if role is Role.ENCODER else VIDEO_TOKENS if _is_for_video(config) else PICTURE_TOKENS
        )

    def of(self, count: int) -> int:
        return int((self.fixed + self.each * count) * _SLACK)

    def of_graph(self, count: int, blocks: int, is_checkpointed: bool) -> int:
        """What a forward pass keeps for the backward one, at the least."""
        return int(blocks * (self._state if is_checkpointed else self._of_block) * count * _SLACK)

    def of_backward(self, count: int) -> int:
        """What the backward pass needs besides."""
        return int((self._largest_layer + _BACKWARD_COPIES * self._of_block * count) * _SLACK)

    def count(self, inputs: Sequence[torch.Tensor], method: str) -> int:
        """The tokens or pixels of a call with these tensors."""
        if not inputs:
            return self.typical
        if self.role is Role.VAE:  # Video is coded a few frames at a time.
            largest = max(inputs, key=torch.Tensor.numel)
            pixels = math.prod(largest.shape[-2:]) * (self.scale**2 if method == "decode" else 1)
            return pixels * (len(largest) if largest.ndim > 3 else 1) * min(math.prod(largest.shape[2:-2]), 4)
        if self.role is Role.ENCODER:
            return max(math.prod(x.shape[:2]) for x in inputs)
        # Sequences count by their length, and latents by their 2x2 patches. Position ids are narrow.
        sequences = sum(math.prod(x.shape[:2]) for x in inputs if x.ndim == 3 and x.shape[2] > 8)
        return sequences + sum(x.numel() // max(x.shape[1], 1) // 4 for x in inputs if x.ndim > 3)
