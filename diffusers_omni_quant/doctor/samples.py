"""Random inputs and layers, in the types that a device runs."""

from __future__ import annotations

import torch
from torch import nn

from ..layers import QuantizedLinear
from ..products import EIGHT_BIT
from ..weights.payload import make_payload

_DISTINCT_ROWS = 64  # A CPU would take many seconds to round a whole layer.


def dtype_for(device: torch.device) -> torch.dtype:
    """GPUs before the RTX 30 only emulate BF16."""
    is_old = device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float16 if is_old else torch.bfloat16


def normal(device: torch.device, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=dtype_for(device))


def layer_shape(device: torch.device) -> tuple[int, int, int]:
    """Tokens, input and output width: FLUX.2-klein 9B's MLP at 1024x1024, or on a CPU a prompt in its encoder."""
    return (64, 4096, 1024) if device.type == "cpu" else (4608, 4096, 12288)


def products_on(device: torch.device) -> list[str]:
    return [name for name, product in EIGHT_BIT.items() if product.obstacle(layer_shape(device)[1:], device) is None]


def value_dtype(device: torch.device) -> torch.dtype:
    """Of 8-bit attention."""
    return torch.float8_e4m3fn if "fp8" in products_on(device) else torch.float16


def packed_layer(format: str, product: str, device: torch.device) -> QuantizedLinear:
    _, columns, rows = layer_shape(device)
    dense = nn.Linear(columns, rows, bias=False, device="meta", dtype=dtype_for(device))
    layer = QuantizedLinear(dense, format, product)
    qweight, scale = make_payload(normal(device, _DISTINCT_ROWS, columns) / columns**0.5, format, layer.code)
    layer.qweight = nn.Parameter(qweight.repeat(rows // _DISTINCT_ROWS, 1), requires_grad=False)
    layer.scale = None if scale is None else scale.repeat(rows // _DISTINCT_ROWS).view(torch.int32)
    return layer
