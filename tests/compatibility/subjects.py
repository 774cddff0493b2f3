"""The matrix: a small quantized model for each host, backend and forward, beside its dequantized twin."""

import copy
from dataclasses import dataclass

import accelerate
import diffusers
import peft
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from torch import nn

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config, miniature, pipeline_config, report
from diffusers_omni_quant.layers import packed_layers
from tests.support.models import ENCODERS, relative_error, run
from tests.support.shallow import LAYERS, OUT_LAYERS, SHALLOW

BACKENDS = {
    "fp8": FP8Config,
    "gguf": lambda **options: GGUFConfig(quant_type="Q4_K_M", compute="exact", **options),
    "gguf_fp8": lambda **options: GGUFConfig(quant_type="Q4_K_M", compute="fp8", **options),
    "int8": INT8Config,
    "gguf_int8": lambda **options: GGUFConfig(quant_type="Q4_K_M", compute="int8", **options),
}
# 8-bit products round their activations, which the twin does not.
EXACT, ROUNDED = 5e-4, 0.09

BLOCKS = {"offload_type": "block_level", "num_blocks_per_group": 1}
LEAVES = {"offload_type": "leaf_level"}
GROUPS = {
    "block": BLOCKS,
    "leaf": LEAVES,
    "block_disk": BLOCKS,
    "leaf_disk": LEAVES,
    "block_stream": BLOCKS | {"use_stream": True},
    "leaf_stream": LEAVES | {"use_stream": True, "record_stream": True},
    "block_stream_disk": BLOCKS | {"use_stream": True},
}
MODES = [
    pytest.param(mode, marks=[pytest.mark.gpu] if "stream" in mode else []) for mode in ("model", "sequential", *GROUPS)
]


def tolerance_of(backend):
    return EXACT if backend == "gguf" else ROUNDED / 2 if "int8" in backend else ROUNDED


def twin_of(model, folder):
    """The dense checkpoint with the quantized model's values. Made without `dequantize()`, which it checks."""
    twin = type(model).from_pretrained(folder, dtype=model.dtype).to(model.device)
    with torch.no_grad():
        for name, layer in packed_layers(model).items():
            twin.get_submodule(name).weight.copy_(layer.dense_weight())
    return twin


def stock_blocks(model):
    """Why each block that did not run fused did not."""
    blocks = report(model).components["model"].blocks
    return {block.note for block in blocks if not block.fused}


@dataclass
class Subject:
    name: str
    backend: str
    fused: bool
    device: torch.device
    model: nn.Module
    twin: nn.Module

    @property
    def tolerance(self):
        return tolerance_of(self.backend)

    @property
    def is_encoder(self):
        return self.name in ENCODERS

    @property
    def both(self):
        return self.model, self.twin

    def copy(self):
        return copy.deepcopy(self)

    def run(self, model=None, **options):
        return run(self.model if model is None else model, self.name, self.device, **options)

    def check(self, model=None, *, unlike=None, **options):
        """Compare with the twin. `unlike` is an earlier output, which the tolerance must tell from this one."""
        actual, expected = self.run(model, **options), self.run(self.twin, **options)
        assert relative_error(actual, expected) < self.tolerance
        if unlike is not None:
            assert relative_error(unlike, expected) > 2 * ROUNDED
        return actual

    def check_fused(self, model=None):
        assert stock_blocks(self.model if model is None else model) == (set() if self.fused else {"fused=False"})

    def pipeline(self, model=None):
        """A pipeline of this model alone, for its LoRA and offloading methods."""
        model = self.model if model is None else model
        parts = dict.fromkeys(("scheduler", "vae", "text_encoder", "tokenizer", "transformer"))
        if self.is_encoder:
            parts |= {"text_encoder": model, "text_encoder_2": None, "tokenizer_2": None}
            return diffusers.FluxPipeline(**parts)
        return diffusers.Flux2Pipeline(**parts | {"transformer": model})

    def each_pipeline(self, method, *args, **kwargs):
        if "fuse" in method:
            kwargs["components"] = ["text_encoder" if self.is_encoder else "transformer"]
        for model in self.both:
            getattr(self.pipeline(model), method)(*args, **kwargs)

    def load_lora(self, adapter="a", seed=1, rank=4, strength=1.0, **options):
        weights = lora_weights(self.model, seed, rank, strength)
        for model in self.both:
            if self.is_encoder:
                targets = sorted({key.partition(".lora_")[0] for key in weights})
                config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets)
                model.load_adapter(
                    adapter_name=adapter, peft_config=config, adapter_state_dict=copy.deepcopy(weights), **options
                )
                model.set_adapter(adapter)
            else:
                self.pipeline(model).load_lora_weights(prefixed("transformer", weights), adapter, **options)


def lora_weights(model, seed=1, rank=4, strength=1.0):
    """An adapter on every quantized linear layer, square or not."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for path, layer in packed_layers(model).items():
        if isinstance(layer, nn.Linear):
            name = path.removesuffix(".base_layer")
            down = torch.randn(rank, layer.in_features, generator=generator) / layer.in_features**0.5
            up = torch.randn(layer.out_features, rank, generator=generator) / rank**0.5
            weights |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up * 0.3 * strength}
    return weights


def prefixed(component, weights):
    return {f"{component}.{key}": value.clone() for key, value in weights.items()}


def offload(model, mode, device, folder):
    model.to("cpu")
    if mode == "model":
        accelerate.cpu_offload_with_hook(model, device)
    elif mode == "sequential":
        accelerate.cpu_offload(model, device)
    else:
        disk = {"offload_to_disk_path": str(folder)} if "disk" in mode else {}
        apply_group_offloading(model, device, **GROUPS[mode], **disk)


def load_miniature(backend="fp8", folder=SHALLOW, **options):
    spec = pipeline_config({"transformer": BACKENDS[backend](), "text_encoder": BACKENDS[backend]()})
    options.setdefault("dtype", torch.float32)
    return diffusers.Flux2Pipeline.from_pretrained(folder, quantization_config=spec, **options)


def draw(pipeline, **changes):
    pipeline.set_progress_bar_config(disable=True)
    settings = miniature.SETTINGS | {"num_inference_steps": 2, "max_sequence_length": 16} | changes
    if pipeline.text_encoder.config.get_text_config().num_hidden_layers == LAYERS:
        settings = OUT_LAYERS | settings
    generator = torch.Generator().manual_seed(0)
    return pipeline(prompt=miniature.PROMPTS[0], generator=generator, output_type="pt", **settings).images.float().cpu()
