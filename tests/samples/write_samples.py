"""Writes the samples of the current format version: `python -m tests.samples.write_samples`.

A released version's samples stand for its users' files, so they are never written again.
"""

import functools
import itertools
import tempfile
from pathlib import Path

import diffusers
import safetensors.torch
import torch
import transformers

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config
from diffusers_omni_quant.layers import LowRank, QuantizedLinear
from diffusers_omni_quant.planning.configs import FORMAT_VERSION
from tests.support.comfy import comfy_layer
from tests.support.models import main_output


def transformer(width):
    model = diffusers.Flux2Transformer2DModel(
        in_channels=4,
        num_layers=0,
        num_single_layers=1,
        attention_head_dim=width,
        num_attention_heads=1,
        joint_attention_dim=4,
        timestep_guidance_channels=4,
        mlp_ratio=1.0,
        axes_dims_rope=(width // 4,) * 4,
        guidance_embeds=False,
    )
    model.single_stream_modulation.linear.weight.data *= 16  # So that the block matters.
    arguments = {name: torch.randn(1, 3, 4) for name in ("hidden_states", "encoder_hidden_states")}
    arguments |= {name: torch.randint(0, 8, (3, 4)) for name in ("img_ids", "txt_ids")}
    return model, arguments | {"timestep": torch.tensor([0.5])}


def encoder(width, **changes):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "head_dim"), width)
    counts = dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    config = transformers.Qwen3Config(**sizes | counts | changes, vocab_size=8, initializer_range=0.2)
    return transformers.Qwen3Model(config), {"input_ids": torch.arange(4)[None]}


def comfy_file(dense, folder):
    """A config for a file whose layers take ComfyUI's formats in turn. Some need the wider rows."""
    narrow = itertools.cycle(("FP8_E5M2", "MXFP8", "NVFP4_SCALED", "INT8_R1", "W4A8_F32_R16", "W6A8_R64"))
    wide, tensors = iter(("W3A8", "W4A4", "W5A8", "FP8_BLOCKS")), dense.state_dict()
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts, _ = comfy_layer(next(wide if "down" in name else narrow), tensors[name])
        tensors |= {name.removesuffix("weight") + last: part for last, part in parts.items()}
    safetensors.torch.save_file(tensors, path := Path(folder, "comfy.safetensors"))
    return INT8Config(weights=path)


# What is new in this version: the INT8 format and product, packed token tables with scales, and ComfyUI's formats.
SAMPLES = {
    "transformer_int8": (transformer, 64, INT8Config(modules_to_convert="*modulation*")),
    "transformer_gguf": (transformer, 32, GGUFConfig(quant_type="Q8_0", compute="int8")),
    "encoder_int8": (encoder, 16, INT8Config(modules_to_convert="embed_tokens")),
    "encoder_fp8": (encoder, 16, FP8Config(modules_to_convert="embed_tokens")),
    "encoder_comfy": (functools.partial(encoder, intermediate_size=256, num_hidden_layers=4), 64, comfy_file),
}


@torch.no_grad()
def write(folder, build, width, config):
    torch.manual_seed(0)
    dense, arguments = build(width)
    with tempfile.TemporaryDirectory() as source:
        dense.save_pretrained(source)
        config = config(dense, source) if callable(config) else config
        model = type(dense).from_pretrained(source, dtype=torch.bfloat16, quantization_config=config).cpu()
    last = [module for module in model.modules() if isinstance(module, QuantizedLinear)][-1]
    down, up = torch.randn(1, last.in_features) / 4, torch.randn(last.out_features, 1) / 4
    last.low_rank.append(LowRank(down.bfloat16(), up.bfloat16()))
    model.save_pretrained(folder)
    output = main_output(model.to(torch.float32)(**arguments))
    safetensors.torch.save_file(arguments | {"output": output.contiguous()}, folder / "call.safetensors")


if __name__ == "__main__":
    root = Path(__file__).parent / f"v{FORMAT_VERSION}"
    root.mkdir()
    for name, sample in SAMPLES.items():
        write(root / name, *sample)
