"""One pipeline with compiled blocks, graphs and a fused VAE goes through a user's day, beside a twin with none."""

import copy

import diffusers
import pytest
import torch
from diffusers import FirstBlockCacheConfig
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from torch.utils._pytree import tree_unflatten

from diffusers_omni_quant import INT8Config, fit, quantize, report
from diffusers_omni_quant.fusion.compiler import is_capturing
from tests.fusion.test_compiled import compilations  # noqa: F401
from tests.fusion.test_replay import make_every_call_wait_for_python
from tests.fusion.test_vae import PICTURES
from tests.support.exact import relative_error

pytestmark = pytest.mark.slow


def dense_pipeline():
    sizes = {"num_attention_heads": 4, "attention_head_dim": 64, "text_embed_dim": 64, "time_embed_dim": 64}
    pipe = diffusers.CogView4Pipeline(
        tokenizer=None,
        text_encoder=None,
        vae=diffusers.AutoencoderKL(**PICTURES, latent_channels=16).eval(),
        transformer=diffusers.CogView4Transformer2DModel(**sizes, num_layers=4, condition_dim=16).eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def picture(pipe, side=32, **options):
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randn(1, 20, 64, generator=generator).to(pipe._execution_device)
    options |= {"height": side, "width": side, "num_inference_steps": 4, "guidance_scale": 1, "output_type": "pt"}
    return pipe(prompt_embeds=prompt, generator=generator, **options).images - 0.5


def paths(pipe):
    return {(block.compiled, block.replayed, block.note) for block in report(pipe).components["transformer"].blocks}


def check(pipe, twin, **options):
    """The first picture is made without graphs, and the second with them."""
    first = picture(pipe, **options)
    assert torch.equal(picture(pipe, **options), first)
    assert relative_error(first, picture(twin, **options)) < 0.03
    assert paths(pipe) == {(True, torch.cuda.is_available(), "")}
    assert all(block.fused for block in report(pipe).components["vae"].blocks)
    return first


@pytest.fixture
def pipes(device, monkeypatch):
    make_every_call_wait_for_python(monkeypatch)
    dense = dense_pipeline().to(device)
    return quantize(copy.deepcopy(dense), "int8"), quantize(dense, INT8Config(fused=False))


def test_adapters_come_and_go(pipes, compilations):  # noqa: F811
    donor = dense_pipeline().transformer
    donor.add_adapter(LoraConfig(r=4, lora_alpha=4, target_modules=["to_v", "net.2"], init_lora_weights=False))
    adapter = {f"transformer.{key}": 3 * value for key, value in get_peft_model_state_dict(donor).items()}
    plain = check(*pipes)
    for pipe in pipes:
        pipe.load_lora_weights(dict(adapter), adapter_name="style")
    styled = check(*pipes)
    assert relative_error(styled, plain) > 0.1
    assert relative_error(check(*pipes, attention_kwargs={"scale": 0.3}), styled) > 0.1
    assert torch.equal(picture(pipes[0]), styled)
    assert len(compilations) == 2
    for pipe in pipes:
        pipe.unload_lora_weights()
    assert torch.equal(check(*pipes), plain)
    for pipe in pipes:
        pipe.load_lora_weights(dict(adapter), adapter_name="style")
        pipe.fuse_lora()
        pipe.unload_lora_weights()
    assert relative_error(check(*pipes), styled) < 0.03


def test_step_caches_saving_a_second_pipeline_and_interrupts(pipes, compilations, tmp_path, device):  # noqa: F811
    pipe, plain = pipes[0], check(*pipes)
    for each in pipes:
        each.transformer.enable_cache(FirstBlockCacheConfig(threshold=100))
    assert not torch.equal(check(*pipes), plain)
    for each in pipes:
        each.transformer.disable_cache()

    pipe.save_pretrained(tmp_path)
    saved = type(pipe).from_pretrained(tmp_path, text_encoder=None, tokenizer=None).to(device)
    for other in (saved, type(pipe).from_pipe(pipe)):
        check(other, pipes[1], side=48)
        assert torch.equal(picture(other), plain)

    def interrupt(*args):
        raise KeyboardInterrupt

    with pipe.transformer.transformer_blocks[2].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        picture(pipe)
    assert torch.equal(picture(pipe), plain)
    assert len(compilations) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["compiler.lower", "replay.tree_unflatten", "compiler.tree_unflatten"])
def test_an_interrupt_in_a_compile_or_a_capture_leaves_no_trace(pipes, where, monkeypatch):
    def interrupt(*args):
        if where != "compiler.tree_unflatten" or is_capturing():
            raise KeyboardInterrupt
        return tree_unflatten(*args)

    monkeypatch.setattr("diffusers_omni_quant.fusion.replay._REST", 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"diffusers_omni_quant.fusion.{where}", interrupt)
        picture(pipes[0])
    check(*pipes)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["fit", "model", "group", "sequential"])
def test_offloading(pipes, way, device):
    pipe, plain = pipes[0], check(*pipes)
    if way == "fit":
        fit(pipe)
    elif way == "group":
        pipe.transformer.enable_group_offload(device, num_blocks_per_group=1, use_stream=True)
    else:
        getattr(pipe, f"enable_{way}_cpu_offload")()
    for _ in range(3):
        assert relative_error(picture(pipe), plain) < (0.03 if way == "sequential" else 1e-30)
