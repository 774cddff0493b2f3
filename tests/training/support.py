"""Small models of every family with adapters on their blocks, and the gradients that they are compared with."""

import contextlib
from unittest import mock

import torch
from peft import LoraConfig
from torch.utils._pytree import tree_leaves

from diffusers_omni_quant import quantize
from diffusers_omni_quant.layers import QuantizedLinear
from tests.fusion import families
from tests.support import models

CASES = ("flux2", "qwen_image", "z_image", *families.CASES)


def adapted(case, config, device, dtype=torch.float32, **lora):
    """Every linear layer of every block has a float32 adapter, whose second matrix is not zero."""
    model = families.build(case) if case in families.CASES else models.build(case)
    model = quantize(torch.nn.Module.to(model.bfloat16(), dtype), config).to(device)
    names = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    inside = [name for name in names if any(part.isdigit() for part in name.split(".")[:2]) and "embed" not in name]
    model.add_adapter(LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": inside} | lora))
    generator = torch.Generator().manual_seed(2)
    for name, parameter in trained(model).items():
        spread = 0.02 if "lora_B" in name else parameter.shape[-1] ** -0.5
        parameter.data = (torch.randn(parameter.shape, generator=generator) * spread).to(device)
    return model.train()


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def loss_of(model, case, device, dtype=torch.float32):
    call = families.call(case, model, device, dtype) if case in families.CASES else models.inputs(case, device, dtype)
    outputs = [each for each in tree_leaves(model(**call | {"return_dict": False})) if isinstance(each, torch.Tensor)]
    generator = torch.Generator().manual_seed(3)
    return sum((each.float() * torch.randn(each.shape, generator=generator).to(device)).mean() for each in outputs)


def gradients(model, case, device, dtype=torch.float32, autocast=None, factor=1.0):
    model.zero_grad()
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        loss = loss_of(model, case, device, dtype)
    (loss * factor).backward()
    return {name: each.grad for name, each in trained(model).items() if each.grad is not None}


@contextlib.contextmanager
def dense_backward():
    """A quantized layer gives its own values, and the gradient that autograd finds for its decoded weight."""
    forward = QuantizedLinear.forward

    def straight_through(layer, x):
        with torch.no_grad():
            values, weight = forward(layer, x), layer.dense_weight()
        dense = torch.nn.functional.linear(x, weight.to(x.dtype), layer.bias)
        return values + (dense - dense.detach())

    with mock.patch.object(QuantizedLinear, "forward", straight_through):
        yield


def cosine(first, second):
    assert first.keys() == second.keys()
    ours, theirs = (torch.cat([each[name].flatten() for name in first]).double() for each in (first, second))
    return float(ours @ theirs / (ours.norm() * theirs.norm()))
