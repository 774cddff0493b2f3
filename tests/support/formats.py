"""A packed matrix in each format, with its values as an independent decoder gives them."""

import torch

from diffusers_omni_quant import ggml
from diffusers_omni_quant.weights.checkpoints.published import published_tensors
from diffusers_omni_quant.weights.checkpoints.stored import Stored, in_memory
from tests.support.comfy import PUBLISHED, comfy_layer
from tests.support.exact import rotate_exactly
from tests.support.gguf_files import dequantize, random_blocks

# The others differ from one of these only in their rotation or the type of their scales.
SAMPLED = (*PUBLISHED, *ggml.FORMATS)


def packed_sample(format, rows, columns):
    if format in PUBLISHED and format not in ("FP8", "INT8"):
        tensors, weight = comfy_layer(format, torch.randn(rows, columns) / 20)
        stored = published_tensors({f"a.{name}": in_memory(tensor) for name, tensor in tensors.items()}, {}, "sample")
        assert stored["a.weight"].format == format
        return stored["a.weight"], weight.double()
    scales = None
    if format == "FP8":
        values, scales = (torch.randn(rows, columns) * 100).to(torch.float8_e4m3fn), torch.rand(rows) / 1e3 + 1e-4
        weight = values.double() * scales[:, None]
    elif format == "INT8":
        values, scales = (torch.randn(rows, columns) * 28).to(torch.int8), torch.rand(rows) / 1e3 + 1e-3
        weight = rotate_exactly(values, 256) * scales[:, None]
    else:
        values = torch.from_numpy(random_blocks(format, rows, columns))
        weight = torch.from_numpy(dequantize(values, format)).double()
    read_scales = None if scales is None else lambda start, stop: scales[start:stop]
    return Stored(
        format, (rows, columns), lambda start, stop: values.view(torch.uint8)[start:stop], read_scales
    ), weight
