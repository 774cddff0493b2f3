"""Random models in ComfyUI's formats, made by its library comfy-kitchen, for the benchmarks."""

import json
from pathlib import Path

import random_models
import safetensors.torch
import torch

_ROTATED = {"convrot": True, "convrot_groupsize": 256}
# The library's layout, its arguments, and the layer's marker.
FORMATS = {
    "comfy-int8": (
        "TensorWiseINT8Layout",
        {"per_channel": True, **_ROTATED},
        {"format": "int8_tensorwise", **_ROTATED},
    ),
    "comfy-w4a8": ("AsymW4A8Int8Layout", {}, {"format": "asym_w4a8_int8"}),
    "comfy-nvfp4": ("TensorCoreNVFP4Layout", {}, {"format": "nvfp4"}),
}


def _packed(kind: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    from comfy_kitchen import tensor, use_backend

    name, arguments, marker = FORMATS[kind]
    layout = getattr(tensor, name)
    with use_backend("eager"):  # Its own NVFP4 encoder needs a Blackwell card.
        quantized = layout.quantize(weight, **arguments)
    parts = {"weight" + end: part for end, part in layout.state_dict_tensors(*quantized).items()}
    return parts | {"comfy_quant": torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)}


def file(name: str, kind: str, folder: Path) -> Path:
    """Write the model as one file, with the matrices of its blocks in that format."""
    if (path := folder / f"{name}-{kind}.safetensors").exists():
        return path
    torch.manual_seed(0)
    tensors, made = {}, {}
    for key, like in random_models.empty(name).state_dict().items():
        (layer, _, last), first = key.rpartition("."), random_models.first_block(key)
        if first not in made:
            values = random_models.random_values(key, like.shape)
            made[first] = _packed(kind, values) if like.ndim == 2 and "blocks" in key else {last: values}
        tensors |= {f"{layer}.{end}": part.contiguous().to("cpu", copy=True) for end, part in made[first].items()}
    safetensors.torch.save_file(tensors, path)
    return path


def use_own_layer(layer: torch.nn.Linear) -> None:
    """Give the layer that library's rotated INT8 weight, and so its product."""
    from comfy_kitchen.tensor import QuantizedTensor

    name, arguments, _ = FORMATS["comfy-int8"]
    layer.weight = torch.nn.Parameter(QuantizedTensor.from_float(layer.weight, name, **arguments), requires_grad=False)
