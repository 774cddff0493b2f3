"""Small jobs that between them call every kernel, the way that models do. A test finds a kernel that none calls."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import diffusers
import torch

from .. import ggml, miniature
from ..formats import FORMATS, Payload
from ..fusion.vae import fuse_vae
from ..kernels.attention import int8_attention, regroup
from ..kernels.rows import UNQUANTIZED
from ..pipeline.in_place import quantize
from ..products import EIGHT_BIT, Activations, Update
from . import samples

Workload = Callable[[], object]

_ROWS, _COLUMNS = 48, 512
_TOKENS, _PROMPT = 144, 24  # Neither fills its last tile.
_HEADS = {"attention_head_dim": 128, "num_attention_heads": 2, "num_layers": 1}


def _payload(name: str, device: torch.device) -> Payload:
    format, generator = FORMATS[name], torch.Generator().manual_seed(0)
    if name in ("INT8", "FP8", *ggml.ENCODABLE):
        return format.encode(torch.randn(_ROWS, _COLUMNS, generator=generator).to(device, samples.dtype_for(device)))
    qweight = torch.randint(256, (_ROWS, format.row_bytes(_COLUMNS)), generator=generator, dtype=torch.uint8)
    scale = torch.rand(_ROWS, generator=generator).to(device) + 0.5
    # Without the top bit of its exponent, a float of any width is finite.
    return Payload((qweight & 0xBF).to(device), scale if format.has_scale(_COLUMNS, UNQUANTIZED) else None)


def _decode(name: str, device: torch.device) -> None:
    format, (qweight, scale), dtype = FORMATS[name], _payload(name, device), samples.dtype_for(device)
    format.decode(Payload(qweight, scale), dtype)
    format.linear(samples.normal(device, 1, 1, _COLUMNS), Payload(qweight, scale), None)
    for product in samples.products_on(device):
        code = EIGHT_BIT[product].code(format, _COLUMNS)
        format.operand(Payload(qweight, format.operand_scale(qweight, code) if scale is None else scale), code)


def format_workloads(device: torch.device) -> dict[str, Workload]:
    """They may run side by side. Formats that differ only in their rotation count as one."""
    return {name: functools.partial(_decode, name, device) for name in FORMATS if not re.search(r"_R\d+$", name)}


def _flux2(device: torch.device) -> tuple[Any, dict[str, torch.Tensor]]:
    model = diffusers.Flux2Transformer2DModel(
        **_HEADS, num_single_layers=1, joint_attention_dim=256, guidance_embeds=False
    )
    return model, {
        "hidden_states": samples.normal(device, 1, _TOKENS, 128),
        "img_ids": torch.randint(16, (_TOKENS, 4), device=device),
        "txt_ids": torch.randint(16, (_PROMPT, 4), device=device),
    }


def _wan(device: torch.device) -> tuple[Any, dict[str, torch.Tensor]]:
    model = diffusers.WanTransformer3DModel(**_HEADS, text_dim=256, ffn_dim=512)
    return model, {"hidden_states": samples.normal(device, 1, 16, 1, 24, 24)}


def _denoise(build: Callable[[torch.device], Any], method: str, device: torch.device) -> None:
    """A step, and the backward pass of one."""
    model, inputs = build(device)
    quantize(torch.nn.Module.to(model, device, samples.dtype_for(device)).eval().requires_grad_(False), method)
    inputs |= {
        "encoder_hidden_states": samples.normal(device, 1, _PROMPT, 256),
        "timestep": samples.normal(device, 1).sigmoid(),
    }
    with torch.no_grad():
        model(**inputs)
    inputs["hidden_states"].requires_grad_()
    output = model(**inputs)[0]
    # Through a loss: cuBLAS warns when a matmul is the first work of autograd's thread.
    (output * torch.randn_like(output)).sum().backward()


def _decode_picture(device: torch.device) -> None:
    config = diffusers.AutoencoderKLFlux2.load_config(miniature.PATH / "vae")
    vae = torch.nn.Module.to(diffusers.AutoencoderKLFlux2.from_config(config), device, samples.dtype_for(device))
    fuse_vae(vae.eval())
    with torch.no_grad():
        vae.decode(samples.normal(device, 1, config["latent_channels"], 12, 10))


def _calibrate(device: torch.device) -> None:
    inputs = samples.normal(device, 4 * _COLUMNS, _COLUMNS).float()
    ggml.encode(samples.normal(device, _ROWS, _COLUMNS), "Q4_K", ggml.Feedback(inputs.T @ inputs))


@torch.no_grad()
def _multiply(product: str, device: torch.device) -> None:
    """At a real model's shape, where a product may take another form, and with an adapter."""
    tokens, columns, rows = samples.layer_shape(device)
    layer, x = samples.packed_layer(product.upper(), product, device), samples.normal(device, 1, tokens, columns)
    layer(x)
    update = Update(samples.normal(device, 1, tokens, 32), samples.normal(device, rows, 32) / 8)
    layer.multiply(Activations(x), layer.code, update)


def _attend(device: torch.device) -> None:
    query, key, value = (samples.normal(device, 1, 1024, 2, 128) for _ in range(3))
    mask = torch.arange(1024, device=device)[None] < 900
    int8_attention(query, key, value, mask, samples.value_dtype(device))
    # Clusters of a block each, far apart on a line, have one right order.
    places, video = torch.randperm(1024, device=device)[None], mask.new_ones(1, 1024)
    key = (places // 64)[..., None, None] * samples.normal(device, 1, 1, 2, 128).sign() / 8 + key / 64
    order = regroup(query, key, video)
    int8_attention(query, key, value, None, samples.value_dtype(device), None, order, video.sum(1).int(), 0.4)


def model_workloads(device: torch.device) -> dict[str, Workload]:
    products = samples.products_on(device)
    jobs: dict[str, Callable[[torch.device], object]] = {
        **{f"FLUX.2 in {each}": functools.partial(_denoise, _flux2, each) for each in products or ["int8"]},
        "Wan": functools.partial(_denoise, _wan, "int8"),
        "VAE": _decode_picture,
        "Calibration": _calibrate,
        **{f"A large layer in {each}": functools.partial(_multiply, each) for each in products},
        **({"Attention": _attend} if "int8" in products else {}),
    }
    return {name: functools.partial(job, device) for name, job in jobs.items()}
