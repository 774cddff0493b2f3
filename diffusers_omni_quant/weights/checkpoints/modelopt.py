"""The evidence that NVFP4 weights are in ModelOpt's layout. ComfyUI's has the same names, and often the same shapes."""

from __future__ import annotations

import json
import statistics
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import torch

from ...common.errors import InputError
from ..sources import File
from .limits import parse_bounded
from .repacking import unswizzled
from .stored import Stored

_CONFIG_NAMES = ("config.json", "hf_quant_config.json")
_SAMPLED_LAYERS = 16
# In the trained models tried, the median gain is 2 or more for swizzled scales and under 0.5 for plain ones.
_CLEAR_GAIN = 1.5


def _describes_nvfp4(text: str | bytes, where: str) -> bool:
    try:
        data: Any = parse_bounded(text, where)
        config = data.get("quantization_config") or data
        makers = config.get("quant_method"), (config.get("producer") or {}).get("name")
    except (ValueError, AttributeError) as error:
        raise InputError(f"{where} is not a usable quantization config ({error}). Download it again.") from error
    return "modelopt" in makers and "nvfp4" in json.dumps(config).lower()


def has_config_in_header(metadata: dict[str, str], file: str) -> bool:
    return _describes_nvfp4(metadata.get("quantization_config", "{}"), f"The header of {file}")


def has_config_beside(file: File) -> bool:
    """The config is downloaded, not only read, so that a later load finds it offline."""
    paths = (str(PurePosixPath(file.path).with_name(name)) for name in _CONFIG_NAMES)
    configs = (File(file.store, path) for path in paths if file.store.has(path))
    return any(_describes_nvfp4(config.download().read_bytes(), str(config)) for config in configs)


def is_unpadded(grid: Stored) -> bool:
    """Swizzling pads a grid of scales to whole tiles."""
    return len(grid.shape) == 2 and bool(grid.shape[0] % 128 or grid.shape[1] % 4)


def look_swizzled(grids: Sequence[Stored]) -> bool:
    """ModelOpt can swizzle on export, and its config does not say so.

    A trained matrix has large and small rows and columns, and its scales show them only in their right order.
    """

    def contrast(codes: torch.Tensor) -> float:
        return sum(float(codes.float().mean(axis).var()) for axis in (0, 1)) + 1e-6

    usable = [grid for grid in grids if grid.format in ("F8_E4M3", "U8") and len(grid.shape) == 2 and all(grid.shape)]
    tops = [grid.read_rows(0, 128).view(torch.uint8) for grid in usable[:: len(usable) // _SAMPLED_LAYERS + 1]]
    return bool(tops) and statistics.median(contrast(unswizzled(top)) / contrast(top) for top in tops) > _CLEAR_GAIN
