"""Step caches skip blocks, so each case compares with the twin under the same cache, and with no cache."""

import contextlib

import diffusers
import pytest
import torch

from tests.support.models import inputs, main_output, relative_error

from .subjects import BACKENDS, MODES, offload, stock_blocks

TIMESTEPS = (1000, 750, 500, 250)
GROUP_MODES = [mode for mode in MODES if mode.values[0] in ("block", "leaf", "block_stream")]


def attention_reuse(model):
    return {
        "spatial_attention_block_skip_range": 2,
        "spatial_attention_timestep_skip_range": (0, 700),
        "current_timestep_callback": lambda: model.timestep,
    }


BLOCK_CACHES = {
    "first_block": lambda model: diffusers.FirstBlockCacheConfig(threshold=1e3),
    "magnitude": lambda model: diffusers.MagCacheConfig(num_inference_steps=4, mag_ratios=torch.ones(4)),
}
ATTENTION_CACHES = {
    "taylor_seer": lambda model: diffusers.TaylorSeerCacheConfig(
        cache_interval=2, disable_cache_before_step=1, taylor_factors_dtype=torch.float32
    ),
    "pyramid": lambda model: diffusers.PyramidAttentionBroadcastConfig(**attention_reuse(model)),
    "faster": lambda model: diffusers.FasterCacheConfig(
        **attention_reuse(model), attention_weight_callback=lambda _: 0.5, is_guidance_distilled=True
    ),
}


@torch.no_grad()
def steps(subject, model):
    """Steps that differ widely, so that a reused result is far from a computed one."""
    arguments, outputs = inputs(subject.name, subject.device, batch=1), []
    for step, timestep in enumerate(TIMESTEPS):
        model.timestep, latents = timestep, arguments["hidden_states"].roll(step, -1)
        # diffusers 0.40 remembers which modules had hooks at the first context, so none may precede the cache.
        with model.cache_context("cond") if model.is_cache_enabled else contextlib.nullcontext():
            outputs.append(main_output(model(**arguments | {"hidden_states": latents})))
    return torch.stack(outputs)


def check_cache(subject, enable):
    uncached = steps(subject, subject.model)
    for model in subject.both:
        enable(model)
    actual, expected = (steps(subject, model) for model in subject.both)
    assert relative_error(actual, expected) < subject.tolerance < relative_error(uncached, expected) / 2
    return uncached


@pytest.mark.parametrize("cache", ATTENTION_CACHES)
def test_attention_caches_take_the_stock_forward_until_disabled(transformer, cache):
    uncached = check_cache(transformer, lambda model: model.enable_cache(ATTENTION_CACHES[cache](model)))
    assert stock_blocks(transformer.model) <= {"hooks on inner modules", "fused=False"}
    transformer.model.disable_cache()
    assert torch.equal(steps(transformer, transformer.model), uncached)
    transformer.check_fused()


# On Qwen-Image, because diffusers' first-block cache fails on FLUX.2, quantized or not.
@pytest.mark.parametrize(
    ("cache", "backend", "fused"),
    [(cache, backend, (i + j) % 2 == 0) for i, cache in enumerate(BLOCK_CACHES) for j, backend in enumerate(BACKENDS)],
)
def test_block_caches_keep_the_fused_forward(make_subject, cache, backend, fused):
    subject = make_subject("qwen_image", backend, fused)
    uncached = check_cache(subject, lambda model: model.enable_cache(BLOCK_CACHES[cache](model)))
    subject.check_fused()
    subject.model.disable_cache()
    assert torch.equal(steps(subject, subject.model), uncached)


@pytest.mark.parametrize("cache", BLOCK_CACHES)
@pytest.mark.parametrize("mode", GROUP_MODES)
def test_block_caches_with_gguf_under_group_offload(make_subject, tmp_path, cache, mode):
    subject = make_subject("qwen_image", "gguf")
    offload(subject.model, mode, subject.device, tmp_path)
    check_cache(subject, lambda model: model.enable_cache(BLOCK_CACHES[cache](model)))


def enable_cache_dit(model):
    cache_dit = pytest.importorskip("cache_dit")
    config = cache_dit.DBCacheConfig(
        Fn_compute_blocks=1, max_warmup_steps=1, residual_diff_threshold=1e3, num_inference_steps=len(TIMESTEPS)
    )
    cache_dit.enable_cache(model, cache_config=config)


def test_cache_dit(transformer):
    check_cache(transformer, enable_cache_dit)
    transformer.check_fused()


@pytest.mark.parametrize("mode", GROUP_MODES)
def test_cache_dit_with_gguf_under_group_offload(make_subject, tmp_path, mode):
    subject = make_subject("flux2", "gguf")
    offload(subject.model, mode, subject.device, tmp_path)
    check_cache(subject, enable_cache_dit)
