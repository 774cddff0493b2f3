"""Fused blocks against a float32 run of the dense block, on inputs with outlier channels and strong modulation."""

import inspect

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config, report
from tests.support.models import inputs, relative_error

pytestmark = pytest.mark.usefixtures("fast_paths")

CONFIGS = {
    "fp8": FP8Config,
    "int8": INT8Config,
    "gguf int8": lambda **options: GGUFConfig(quant_type="Q8_0", compute="int8", **options),
    "gguf": lambda **options: GGUFConfig(quant_type="Q8_0", **options),
    "gguf fp8": lambda **options: GGUFConfig(quant_type="Q4_0", compute="fp8", **options),
}
BLOCKS = {
    "flux2 double": ("flux2", "transformer_blocks.1"),
    "flux2 single": ("flux2", "single_transformer_blocks.1"),
    "qwen_image": ("qwen_image", "transformer_blocks.1"),
    "z_image": ("z_image", "layers.1"),
    "z_image refiner": ("z_image", "context_refiner.0"),
    "mistral": ("mistral3", "model.language_model.layers.1"),
    "qwen3": ("qwen3", "model.layers.1"),
}


def recorded_call(model, family, path, device, **sizes):
    """The arguments that the model gives the block, by name, made as hard as a trained model's."""
    block, call = model.get_submodule(path), {}

    def record(module, args, kwargs):
        call.update(inspect.signature(module.forward).bind(*args, **kwargs).arguments)

    with block.register_forward_pre_hook(record, with_kwargs=True):
        model(**inputs(family, device, **sizes))
    call = {name: value for name, value in call.items() if name not in ("kwargs", "cache", "past_key_values")}
    for name, value in call.items():
        if name in ("hidden_states", "encoder_hidden_states", "x") and value is not None:
            call[name] = torch.randn_like(value) * 0.1
            call[name][..., 7::61] *= 20
        elif name.startswith(("temb", "adaln")) and value is not None:
            call[name] = torch.randn_like(value) * (1 if name.startswith("temb_mod") else 3)
    return call


def cast(call, dtype):
    """Activations take the compute dtype; rotary tables stay in float32, as the models keep them."""
    rounded = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, call)
    return rounded | {name: value for name, value in call.items() if name == "image_rotary_emb"}


def assert_as_close_as_unfused(checkpoint, device, case, config, dtype, edit=None, changes=None, **sizes):
    family, path = BLOCKS[case]
    model_class, folder = checkpoint(family, **changes or {})
    dense = model_class.from_pretrained(folder, dtype=torch.float32).to(device)
    call = recorded_call(dense, family, path, device, **sizes)
    call = cast(edit(call) if edit else call, dtype)
    expected = tree_leaves(dense.get_submodule(path)(**cast(call, torch.float32)))

    errors = {}
    for fused in (False, True):
        model = model_class.from_pretrained(folder, dtype=dtype, quantization_config=config(fused=fused)).to(device)
        outputs = tree_leaves(model.get_submodule(path)(**call))
        assert [(out.dtype, out.shape) for out in outputs] == [(dtype, out.shape) for out in expected]
        errors[fused] = [relative_error(*pair) for pair in zip(outputs, expected, strict=True)]
        assert any(block.name == path and block.fused for block in report(model).components["model"].blocks) == fused
    for with_fusion, without in zip(errors[True], errors[False], strict=True):
        assert with_fusion <= 1.1 * without < 0.3


# Each block meets each product once. Formats and float16 take turns.
@pytest.mark.parametrize(
    ("case", "config", "dtype"),
    [
        (case, config, torch.float16 if (index + turn) % 3 == 0 else torch.bfloat16)
        for index, case in enumerate(BLOCKS)
        for turn, config in enumerate(("gguf", *(("fp8", "gguf int8") if index % 2 else ("gguf fp8", "int8"))))
    ],
    ids=str,
)
@torch.no_grad()
def test_as_close_to_float32_as_the_unfused_block(checkpoint, device, case, config, dtype):
    assert_as_close_as_unfused(checkpoint, device, case, CONFIGS[config], dtype, batch=3)


@torch.no_grad()
def test_a_block_with_some_dense_layers(checkpoint, device):
    def config(**options):
        return FP8Config(["to_k", "linear_out"], **options)

    assert_as_close_as_unfused(checkpoint, device, "flux2 double", config, torch.bfloat16, batch=1)


@torch.no_grad()
def test_one_block_mixes_formats_and_products(checkpoint, device):
    model_class, folder = checkpoint("flux2")
    model, other = (
        model_class.from_pretrained(folder, quantization_config=c()).to(device) for c in (INT8Config, FP8Config)
    )
    model.transformer_blocks[1].attn.to_k = other.transformer_blocks[1].attn.to_k
    dense = model_class.from_pretrained(folder).to(device)
    call = recorded_call(dense, "flux2", "transformer_blocks.1", device)
    for actual, expected in zip(model.transformer_blocks[1](**call), dense.transformer_blocks[1](**call), strict=True):
        assert relative_error(actual, expected) < 0.04
    assert all(block.fused for block in report(model).components["model"].blocks)


def masked(call):
    tokens = len(call["image_rotary_emb"][0])
    mask = torch.arange(tokens, device=call["hidden_states"].device) % 3 != 0
    return call | {"joint_attention_kwargs": {"attention_mask": mask.expand(2, 1, 1, tokens).contiguous()}}


def modulated_per_token(call):
    x = call["hidden_states"]
    return call | {"temb_mod": torch.randn(*x.shape[:2], 3 * x.shape[2], device=x.device)}


def separate_streams(call):
    text, image = call["hidden_states"].split([6, 16], 1)
    return call | {"hidden_states": image, "encoder_hidden_states": text, "split_hidden_states": True}


def with_reference_tokens(call):
    x = call.get("x", call.get("hidden_states"))
    which = (torch.arange(x.shape[1], device=x.device) >= x.shape[1] // 2).int().expand(len(x), -1)
    if "x" not in call:
        return call | {"modulate_index": which}
    noisy = call["adaln_input"]
    return call | {"adaln_input": None, "noise_mask": which, "adaln_noisy": noisy, "adaln_clean": -noisy}


@pytest.mark.parametrize(
    ("case", "edit", "changes"),
    [
        ("flux2 double", masked, {}),
        ("flux2 single", masked, {}),
        ("flux2 single", modulated_per_token, {}),
        ("flux2 single", separate_streams, {}),
        ("qwen_image", with_reference_tokens, {"zero_cond_t": True}),
        ("z_image", with_reference_tokens, {}),
    ],
)
@torch.no_grad()
def test_masks_and_reference_images(checkpoint, device, case, edit, changes):
    assert_as_close_as_unfused(checkpoint, device, case, CONFIGS["gguf"], torch.float32, edit, changes)
