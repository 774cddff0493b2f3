"""ComfyUI's formats, written and decoded by its own library."""

import pytest
import torch

from tests.support.published import json_tensor


def _rotated(group):
    return {"convrot": True, "convrot_groupsize": group}


def _a8(name, bits, rotation=256, group=16, **arguments):
    shared = {"group_size": group, "convrot_groupsize": rotation}
    return "AsymW4A8Int8Layout", {"bits": bits, **shared, **arguments}, {"format": name, "params": shared}


# Our name for a format: the library's layout, its arguments, and the layer's marker.
COMFY = {
    "FP8": ("TensorCoreFP8Layout", {}, {"format": "float8_e4m3fn"}),
    "FP8_E5M2": ("TensorCoreFP8Layout", {"dtype": torch.float8_e5m2}, {"format": "float8_e5m2"}),
    "MXFP8": ("TensorCoreMXFP8Layout", {}, {"format": "mxfp8"}),
    "NVFP4_SCALED": ("TensorCoreNVFP4Layout", {}, {"format": "nvfp4"}),
    "INT8": (
        "TensorWiseINT8Layout",
        {"per_channel": True, **_rotated(256)},
        {"format": "int8_tensorwise", **_rotated(256)},
    ),
    "INT8_R64": ("TensorWiseINT8Layout", {"per_channel": True, **_rotated(64)}, _rotated(64) | {"per_row": True}),
    "INT8_R1": ("TensorWiseINT8Layout", {}, {"format": "int8_tensorwise"}),
    "W4A4": ("TensorCoreConvRotW4A4Layout", {}, {"format": "convrot_w4a4"}),
    "W3A8": _a8("w3a8_int8", 3),
    "W4A8": _a8("asym_w4a8_int8", 4),
    "W4A8_F32_R16": _a8("asym_w4a8_int8", 4, 16, 32, codebook=False, scale_dtype=torch.float32),
    "W5A8": _a8("w5a8_int8", 5, codebook=False),
    "W6A8_R64": _a8("w6a8_int8", 6, 64, codebook=False),
}
_NARROW = {"INT8_R16": ("TensorWiseINT8Layout", {"per_channel": True, **_rotated(16)}, _rotated(16))}


def comfy_layer(format, weight):
    """A layer's tensors by their last names, and the float32 values that they stand for."""
    if format == "FP8_BLOCKS":  # Hugging Face's, which that library does not have.
        scales = torch.rand(-(-len(weight) // 128), weight.shape[1] // 128) * 1e-3 + 1e-3
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight)]
        codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread
    name, arguments, marker = (COMFY | _NARROW)[format]
    layout = getattr(pytest.importorskip("comfy_kitchen.tensor"), name)
    data, parameters = layout.quantize(weight.float(), **arguments)
    tensors = {
        "weight" + end: part.contiguous().clone() for end, part in layout.state_dict_tensors(data, parameters).items()
    }
    return tensors | {"comfy_quant": json_tensor(marker)}, layout.dequantize(data, parameters).float()


PUBLISHED = (*COMFY, "FP8_BLOCKS")
