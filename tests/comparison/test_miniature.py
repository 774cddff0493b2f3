"""Quantization's cost in pictures, on trained weights."""

import pytest
import torch
from diffusers import PipelineQuantizationConfig

from diffusers_omni_quant import FP8Config, GGUFConfig, miniature
from diffusers_omni_quant.comparison import compare
from diffusers_omni_quant.comparison.metrics import Metrics
from diffusers_omni_quant.comparison.runs import record
from diffusers_omni_quant.pipeline.opening import load_pipeline
from diffusers_omni_quant.pipeline.running import draw
from tests.comparison.support import QUICK, RED, is_near, is_red_on_blue

PSNR_FLOOR = 40


def run(pipe):
    return record(pipe, "", miniature.PROMPTS, 0, QUICK, pipe.device)


@pytest.fixture(scope="module")
def baseline():
    return run(load_pipeline(miniature.PATH))


def psnrs(pipe, baseline):
    return [score.psnr for score in Metrics().score(run(pipe), baseline)]


def test_it_stays_within_six_megabytes():
    files = [path for path in miniature.PATH.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert sum(path.stat().st_size for path in files) <= 6_000_000


def test_it_draws_what_the_prompt_says():
    pipe = load_pipeline(miniature.PATH)
    circle, square = (draw(pipe, f"a red {shape} on blue", 0, miniature.SETTINGS)[0] for shape in ("circle", "square"))
    assert is_red_on_blue(circle) and is_red_on_blue(square)

    def filled_share_of_its_box(image):
        points = torch.tensor([(x, y) for x in range(64) for y in range(64) if is_near(image.getpixel((x, y)), RED)])
        return len(points) / (points.amax(0) - points.amin(0) + 1).prod().item()

    assert filled_share_of_its_box(circle) == pytest.approx(torch.pi / 4, abs=0.06)
    assert filled_share_of_its_box(square) > 0.93


@pytest.mark.parametrize("spec", ["fp8", "Q8_0"])
def test_eight_bits_stay_above_the_floor(spec, baseline):
    assert all(PSNR_FLOOR < psnr < 100 for psnr in psnrs(load_pipeline(miniature.PATH, spec), baseline))


def test_one_wrong_scale_falls_below_the_floor(baseline):
    pipe = load_pipeline(miniature.PATH, "fp8")
    pipe.transformer.single_transformer_blocks[0].attn.to_out.scale.data.view(torch.float32).mul_(4)
    assert max(psnrs(pipe, baseline)) < PSNR_FLOOR


@pytest.mark.gpu
def test_the_gpus_fp8_products_draw_the_same_pictures(tmp_path):
    configs = {
        "weight-only FP8": FP8Config(activation_scheme="none"),
        "FP8": FP8Config(fused=False),
        "fused FP8": FP8Config(fused=True),
        "Q8_0": GGUFConfig(quant_type="Q8_0"),
        "Q8_0 in FP8": GGUFConfig(quant_type="Q8_0", compute="fp8"),
    }
    settings = [PipelineQuantizationConfig(quant_mapping={"transformer": config}) for config in configs.values()]
    comparison = compare(miniature.PATH, settings, miniature.PROMPTS, **miniature.SETTINGS)
    comparison.save(tmp_path)  # To look at, with --basetemp.
    print(list(configs), comparison, sep="\n")

    runs = comparison.to_dict()["runs"]
    worst = {name: min(score["psnr"] for score in run["scores"]) for name, run in zip(configs, runs, strict=True)}
    assert min(worst.values()) > PSNR_FLOOR - 5, worst  # Activations are rounded too.
    if torch.cuda.get_device_capability() >= (8, 9):  # Equal scores would mean that a fast path was not taken.
        assert worst["fused FP8"] != worst["weight-only FP8"] and worst["Q8_0 in FP8"] != worst["Q8_0"]
