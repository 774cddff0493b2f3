"""The step cache that the manual names for each family, through that family's own pipeline call."""

import contextlib

import diffusers
import pytest
import torch

from diffusers_omni_quant import quantize, report
from tests.loading import test_newer_pipelines as newer
from tests.support import modular
from tests.support.models import relative_error
from tests.support.pipelines import build_pipeline, ltx2

pytestmark = pytest.mark.slow

STEPS, SHORT = 4, {"max_sequence_length": 16}
CLIP = SHORT | {"num_frames": 5}


def magnitude(pipe):
    pipe.transformer.enable_cache(diffusers.MagCacheConfig(num_inference_steps=STEPS, mag_ratios=torch.ones(STEPS)))


def first_block(pipe):
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1e3))


def sea(pipe):
    if not hasattr(diffusers, "SeaCacheConfig"):
        pytest.skip("this diffusers has no SeaCache")
    pipe.transformer.enable_cache(diffusers.SeaCacheConfig(threshold=1e3))


def taylor_seer(pipe):
    settings = {"cache_interval": 2, "disable_cache_before_step": 1, "taylor_factors_dtype": torch.float32}
    pipe.transformer.enable_cache(diffusers.TaylorSeerCacheConfig(**settings))


def attention_reuse(pipe):
    reuse = {"spatial_attention_block_skip_range": 2, "spatial_attention_timestep_skip_range": (0, 1000)}
    return reuse | {"current_timestep_callback": lambda: pipe.current_timestep}


def pyramid(pipe):
    pipe.transformer.enable_cache(diffusers.PyramidAttentionBroadcastConfig(**attention_reuse(pipe)))


def faster(pipe):
    settings = {"attention_weight_callback": lambda _: 0.5, "is_guidance_distilled": True}
    pipe.transformer.enable_cache(diffusers.FasterCacheConfig(**attention_reuse(pipe), **settings))


def cache_dit(pipe):
    library, is_modular = pytest.importorskip("cache_dit"), hasattr(pipe, "blocks")
    settings = {"Fn_compute_blocks": 1, "max_warmup_steps": 1, "residual_diff_threshold": 1e3}
    settings |= {"num_inference_steps": STEPS, "enable_separate_cfg": True} if is_modular else {}
    library.enable_cache(pipe.transformer if is_modular else pipe, cache_config=library.DBCacheConfig(**settings))
    return lambda: library.disable_cache(pipe.transformer if is_modular else pipe)  # It patches the pipeline's class.


def assembled(make):
    blocks, parts, _ = make()
    (pipe := blocks.init_pipeline()).update_components(**parts)
    return pipe


FAMILIES = {
    "flux1": (lambda: build_pipeline("flux1"), SHORT),
    "flux2": (lambda: build_pipeline("flux2"), SHORT),
    "klein": (lambda: build_pipeline("klein"), SHORT),
    "qwen_image": (lambda: build_pipeline("qwen_image"), {}),
    "z_image": (lambda: build_pipeline("z_image"), SHORT),
    "wan": (lambda: build_pipeline("wan"), CLIP),
    "chroma": (newer.chroma, SHORT),
    "krea2": (newer.krea2, SHORT),
    "ltx2": (ltx2, CLIP),
    "hunyuan_video15": (newer.hunyuan_video15, {"num_frames": 1}),
    "anima": (lambda: assembled(modular.anima), {"output": "images"}),
    "minimax_h3": (lambda: assembled(modular.minimax_h3), {"num_frames": 124, "output": "videos"}),
}
CASES = [(family, cache_dit) for family in ("flux2", "z_image", "chroma", "krea2", "hunyuan_video15", "anima")]
CASES += [("flux1", first_block), ("qwen_image", first_block), ("klein", magnitude), ("wan", sea)]
CASES += [("ltx2", taylor_seer), ("minimax_h3", taylor_seer), ("flux2", pyramid), ("flux2", faster)]


def with_three_blocks(model):
    torch.manual_seed(0)
    deeper = type(model).from_config(
        model.config | {key: 3 for key in ("num_layers", "n_layers") if key in model.config}
    )
    for name, parameter in deeper.named_parameters():
        if "pad_token" in name or not parameter.any():
            parameter.data.normal_(std=0.05)
    return deeper.eval()


@pytest.mark.parametrize(("family", "enable"), CASES)
def test_it_skips_what_it_skips_in_the_dense_twin(family, enable, fast_paths, device, monkeypatch):
    def output(is_cached=True):
        sizes = {"height": 32, "width": 32, "num_inference_steps": STEPS, "output_type": "pt"}
        if is_cached and family == "anima":
            pytest.importorskip("cache_dit").refresh_context(pipe.transformer, num_inference_steps=STEPS)
        needs_context = is_cached and family == "minimax_h3"
        with pipe.transformer.cache_context("cond") if needs_context else contextlib.nullcontext():
            return pipe(prompt="a red fox", generator=torch.Generator().manual_seed(0), **sizes | call)[0]

    modular.stand_in_for_processors(monkeypatch)
    make, call = FAMILIES[family]
    pipe, outputs = make().to(device), []
    for is_dense in (True, False):
        pipe.transformer = with_three_blocks(pipe.transformer).to(device)
        quantize(pipe.transformer, {"method": "Q8_0", "compute": "exact"})
        if is_dense:
            uncached = pipe.transformer.dequantize() and output(is_cached=False)
        with contextlib.ExitStack() as stack:
            stack.callback(enable(pipe) or (lambda: None))
            outputs += [output()] if is_dense else [output(), output()]
            blocks = report(pipe.transformer).components["model"].blocks
    expected, *actual = outputs
    assert max(relative_error(each, expected) for each in actual) < relative_error(uncached, expected) / 10
    if enable in (magnitude, first_block, sea, cache_dit) and family not in ("anima", "hunyuan_video15"):
        assert all(block.fused for block in blocks)
