"""Editing, video, several LoRAs, and flags that a pipeline would not honour."""

import json
import shutil
import sys
from pathlib import Path

import av
import diffusers
import pytest
import safetensors.torch
import torch
from PIL import Image

from diffusers_omni_quant.pipeline.calling import read_picture
from diffusers_omni_quant.pipeline.opening import load_pipeline
from tests.cli.conftest import DRAW, DRAW_ANY
from tests.comparison.support import write_lora
from tests.support.pipelines import build_pipeline, ltx2
from tests.support.shallow import SHALLOW


def test_a_picture_is_read_as_it_looks(tmp_path):
    upright = Image.new("RGB", (4, 2), "white")
    upright.putpixel((0, 0), (255, 0, 0))
    (exif := Image.Exif())[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    upright.quantize().save(tmp_path / "palette.gif")
    clear = Image.new("RGBA", (4, 2), (0, 255, 0, 0))
    clear.putpixel((0, 0), (255, 0, 0, 255))
    clear.save(tmp_path / "clear.webp", lossless=True)
    for name in ("turned.png", "palette.gif", "clear.webp"):
        assert read_picture(tmp_path / name).tobytes() == upright.tobytes(), name
    Image.new("I;16", (2, 2), 257 * 100).save(tmp_path / "deep.png")
    assert read_picture(tmp_path / "deep.png").getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize("side", [8193, 10_000, 20_000])
def test_a_huge_picture_gets_one_line(omni_quant, side, recwarn):
    Path("huge.pbm").write_text(f"P4 {side} {side} ")
    outcome = omni_quant("generate", SHALLOW, *DRAW, "--image", "huge.pbm")
    assert outcome.code == 2 and "huge.pbm has more pixels than 8192x8192" in outcome.err and not recwarn


@pytest.mark.skipif(sys.platform == "win32", reason="Windows allows no such name")
@pytest.mark.parametrize(("name", "setting"), [("m.gguf", "Q8_0"), ("m.safetensors", "int8")])
def test_a_question_mark_in_a_folder_s_name_changes_nothing(drawn, omni_quant, name, setting):
    model = shutil.copytree(SHALLOW, Path("secret?x=1/model?"))
    assert omni_quant("quantize", model, "--quantization", setting, "--out", file := model.with_name(name)).code == 0
    assert drawn("--quantization", file, model=model) == drawn("--quantization", shutil.copy(file, name))
    assert omni_quant("inspect", file).code == 0
    assert omni_quant("quantize", model, "--quantization", file, "--out", "saved?").code == 0
    config = Path("saved?/transformer/config.json").read_text()
    assert name in config and "secret" not in config


def test_json_reads_with_a_byte_order_mark_and_a_comment_is_named(drawn, omni_quant):
    shutil.copytree(SHALLOW, "model")
    for path in (Path("model/model_index.json"), *Path("model").glob("[!t]*/*config.json")):
        path.write_text(path.read_text(), encoding="utf-8-sig")
    for path in (Path("model/transformer/config.json"), Path("model/text_encoder/config.json")):
        path.write_text(path.read_text(), encoding="utf-16")  # As PowerShell's `>` writes.
    assert drawn("--quantization", '\ufeff{"method": "fp8"}', model="model") == drawn("--quantization", "fp8")
    Path("picture.png").unlink()
    for text in ('// mine\n{"method": "fp8"}', '{"method": "fp8"} # mine', '{/* mine */ "method": "fp8"}'):
        assert "comment on line 1" in omni_quant("generate", "model", *DRAW, "--quantization", text).err
    path.write_text("{\n// mine\n}")
    assert "comment on line 2" in omni_quant("generate", "model", *DRAW, "--quantization", "fp8").err


def test_input_pictures_reach_the_pipeline(drawn):
    for colour in ("red", "green"):
        Image.new("RGB", (64, 64), colour).save(f"{colour}.jpg")
    assert len({drawn("--quantization", "none"), drawn("--image", "red.jpg", "--image", "green.jpg")}) == 2


def test_each_lora_has_its_scale_and_a_folder_keeps_them(drawn, omni_quant, tmp_path):
    lora = ("--lora", write_lora(tmp_path / "style.safetensors"))
    one = drawn(*lora)
    assert one == drawn(*lora, "--lora-scale", 1, *lora, "--lora-scale", 0) != drawn(*lora, *lora)
    assert omni_quant("quantize", SHALLOW, "--quantization", "Q8_0", *lora, "--out", "fused").code == 0
    with_lora, without, saved = (torch.tensor(list(each)).float() for each in (one, drawn(), drawn(model="fused")))
    assert (saved - with_lora).norm() < (saved - without).norm()
    assert "no BF16 baseline" in omni_quant("compare", "fused", *DRAW, "--quantization", "fp8").err


def test_a_video_is_written_and_a_lora_reaches_both_experts(omni_quant):
    build_pipeline("wan").save_pretrained("wan")
    outcome = omni_quant(
        "generate", "wan", *DRAW_ANY, "--frames", 5, "--negative-prompt", "b", "--dtype", "float32", "--json"
    )
    assert json.loads(outcome.out)["frames"] == 5
    with av.open("video.mp4") as video:
        assert [(frame.width, frame.height) for frame in video.decode(video=0)] == [(64, 64)] * 5
    width = build_pipeline("wan").transformer.blocks[0].attn1.to_q.in_features
    weights = {"A": torch.ones(2, width), "B": torch.ones(width, 2)}
    safetensors.torch.save_file(
        {f"transformer.blocks.0.attn1.to_q.lora_{k}.weight": t for k, t in weights.items()}, "l.safetensors"
    )
    pipeline = load_pipeline("wan", lora="l.safetensors", lora_scale=0.5)
    scales = [each.blocks[0].attn1.to_q.scaling for each in (pipeline.transformer, pipeline.transformer_2)]
    assert scales == [{"lora_0": 0.5}] * 2


@pytest.mark.parametrize(("flags", "rate"), [((), 24), (("--fps", 10), 10)])
def test_a_video_has_its_sound_at_the_pipeline_s_rates(omni_quant, flags, rate):
    ltx2().save_pretrained("ltx")
    outcome = omni_quant("generate", "ltx", *DRAW_ANY, "--frames", 5, "--quantization", "int8", *flags)
    assert outcome.code == 0, outcome.err
    with av.open("video.mp4") as video:
        assert (video.streams.video[0].average_rate, video.streams.audio[0].rate) == (rate, 22050)
        assert any(frame.to_ndarray().any() for frame in video.decode(audio=0))


def test_a_mask_reaches_an_inpainting_pipeline(drawn):
    diffusers.FluxInpaintPipeline(**build_pipeline("flux1").components).save_pretrained("inpaint")
    Image.linear_gradient("L").resize((64, 64)).save("input.jpg")
    Image.new("RGBA", (64, 64), (255, 255, 255, 0)).save("clear.png")
    for colour in ("black", "white"):
        Image.new("1", (64, 64), colour).save(f"{colour}.png")
    clear, black, white = (
        drawn("--image", "input.jpg", "--mask", f"{mask}.png", model="inpaint", draw=DRAW_ANY)
        for mask in ("clear", "black", "white")
    )
    assert clear == black != white


@pytest.mark.parametrize(("name", "setting"), [("style.gguf", "Q8_0"), ("style.safetensors", "int8")])
def test_a_single_file_keeps_a_lora(drawn, omni_quant, tmp_path, name, setting):
    lora = ("--lora", write_lora(tmp_path / "lora.safetensors"))
    assert omni_quant("quantize", SHALLOW, "--quantization", setting, *lora, "--out", name).code == 0
    pictures = drawn(*lora), drawn(), drawn("--quantization", name)
    with_lora, without, saved = (torch.tensor(list(each)).float() for each in pictures)
    assert (saved - with_lora).norm() < (saved - without).norm() / 2


@pytest.mark.parametrize(
    ("kind", "flags", "cause"),
    [
        ("QwenImagePipeline", "--guidance 4", "ignores --guidance"),
        ("QwenImagePipeline", "--true-cfg-scale 4", "without a negative prompt"),
        ("FluxPipeline", "--negative-prompt b", "unless --true-cfg-scale"),
        ("QwenImageEditPipeline", "", "give --image"),
        ("Flux2Pipeline", "--frames 5", "takes no --frames"),
        ("Flux2Pipeline", "--set sigma=1", "Did you mean 'sigmas'"),
        ("Flux2Pipeline", "--steps 2 --set num_inference_steps=3", "set already"),
        ("Flux2Pipeline", "--image model/model_index.json", "model_index.json"),
        ("Flux2Pipeline", "--lora a --lora b --lora-scale 1", "2 LoRAs and 1 scales"),
        ("WanPipeline", "--out a.png", ".mp4"),
    ],
)
def test_a_call_that_would_go_wrong_gets_one_line_and_needs_no_weights(omni_quant, kind, flags, cause):
    shutil.copytree(SHALLOW, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    index = Path("model/model_index.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"_class_name": kind}))
    outcome = omni_quant("generate", "model", "--prompt", "a", *flags.split())
    assert outcome.code == 2 and cause in outcome.err and outcome.err.count("\n") == 1
