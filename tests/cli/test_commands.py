import json
import os
import runpy
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from PIL import Image

from diffusers_omni_quant import miniature
from diffusers_omni_quant.cli import main
from diffusers_omni_quant.common.staging import PREFIX
from tests.cli.conftest import DRAW, DRAW_ANY
from tests.comparison.support import is_red_on_blue, write_lora
from tests.support.shallow import SHALLOW

MODEL = SHALLOW


def test_the_package_runs_as_a_module(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["-m", "compare", "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("diffusers_omni_quant", run_name="__main__")
    assert "usage: omni-quant compare" in capsys.readouterr().out


def test_demo_compares_four_settings_and_says_that_it_is_a_miniature(omni_quant):
    outcome = omni_quant("demo", "--out", "my [demo]")
    assert outcome.code == 0 and "miniature" in outcome.out and "my [demo]" in outcome.out
    runs = json.loads(Path("my [demo]/comparison.json").read_text())["runs"]
    assert [run["label"] for run in runs] == ["int8", "fp8", "Q4_K_M", "Q2_K"]
    assert runs[0]["scores"][0]["psnr"] > runs[2]["scores"][0]["psnr"] > runs[3]["scores"][0]["psnr"] > 15
    with Image.open("my [demo]/comparison.png") as sheet:
        assert sheet.width > 5 * 192


def test_generate_writes_the_picture_and_json_alone_on_stdout(omni_quant):
    outcome = omni_quant("generate", miniature.PATH, *DRAW_ANY, "--quantization", "FP8", "--out", "new/a.png", "--json")
    result = json.loads(outcome.out)
    assert is_red_on_blue(Image.open(result["file"])) and "FP8" in json.dumps(result["report"])


def test_every_spelling_of_a_setting_draws_the_same(drawn):
    expected = drawn("--quantization", "fp8")
    assert drawn("--quantization-config", '{"method": "fp8"}') == expected
    assert drawn("--diffusion-quantization-config", '{"text_encoder": "fp8", "transformer": "fp8"}') == expected
    assert drawn("--quantization-config", '{"text_encoder": "fp8", "transformer": null}') != expected
    assert drawn("--quantization", "fp8", "--seed", 1) != expected
    assert drawn("--quantization", "fp8", "--offload", "model") == expected


def test_a_lora_applies_at_its_scale(drawn, tmp_path):
    lora = ("--quantization", "Q8_0", "--lora", write_lora(tmp_path / "style.safetensors"))
    assert drawn(*lora) != drawn(*lora, "--lora-scale", 0) == drawn("--quantization", "Q8_0")


def test_a_lora_for_another_model_is_an_error(omni_quant, tmp_path):
    outcome = omni_quant("generate", MODEL, *DRAW, "--lora", write_lora(tmp_path / "sd.safetensors", "unet.mid.to_v"))
    assert outcome.code == 2 and "matches the LoRA" in outcome.err


def test_a_quantized_folder_draws_what_quantizing_at_load_does(omni_quant, drawn):
    assert omni_quant("quantize", MODEL, "--quantization", "fp8", "--out", "saved").code == 0
    assert [path.name for path in Path().iterdir()] == ["saved"]
    assert drawn(model="saved") == drawn("--quantization", "fp8")


def test_an_exported_file_draws_what_quantizing_at_load_does(omni_quant, drawn):
    outcome = omni_quant("quantize", MODEL, "--quantization", "q8_0", "--out", "mini.gguf", "--json")
    assert json.loads(outcome.out) == {"path": "mini.gguf", "bytes": Path("mini.gguf").stat().st_size}
    at_load = drawn("--quantization", '{"transformer": "Q8_0"}')
    assert drawn("--quantization", "gguf", "--gguf-model", "mini.gguf") == at_load


@pytest.mark.parametrize(("limit", "code"), [(0.5, 0), (1e-12, 3)])
def test_the_lpips_gate(omni_quant, random_backbone, limit, code):
    Path("prompts.txt").write_text("a white cross on green\r\n", encoding="utf-16")
    flags = ("--prompts-file", "prompts.txt", "--quantization", "fp8", "--max-lpips", limit, "--json")
    outcome = omni_quant("compare", MODEL, *DRAW, *flags)
    assert outcome.code == code and ("a white cross on green" in outcome.err) == bool(code)
    assert [score["lpips"] > 0 for score in json.loads(outcome.out)["runs"][0]["scores"]] == [True, True]


def test_a_gate_that_cannot_be_measured_fails_and_the_other_metrics_remain(omni_quant):
    outcome = omni_quant("compare", MODEL, *DRAW, "--quantization", "fp8", "--max-lpips", 1)
    assert outcome.code == 3 and "LPIPS was not measured" in outcome.err
    assert " dB" in outcome.out and Path("comparison/comparison.png").exists()


def test_quantize_keeps_the_licence_and_card_and_clears_what_a_killed_run_left(omni_quant):
    shutil.copytree(MODEL, "source")
    Path("source/LICENSE.md").write_text("Terms")
    Path("source/README.md").write_text("---\nlicense: other\n---\n# Mine")
    Path(f"saved/{PREFIX}abc/new").mkdir(parents=True)
    assert omni_quant("quantize", "source", "--quantization", "int8", "--out", "saved").code == 0
    card = Path("saved/README.md").read_text()
    assert card.startswith("---\nlicense: other\n---\n# Mine") and "import diffusers_omni_quant" in card
    assert Path("saved/LICENSE.md").read_text() == "Terms" and not list(Path("saved").glob(".*"))


def test_a_fault_of_the_package_is_not_passed_off_as_a_mistake(omni_quant, monkeypatch):
    monkeypatch.setattr("diffusers_omni_quant.weights.payload.row_layout", lambda *_: (0, 1, 2))
    with pytest.raises(ValueError, match="too many values"):
        omni_quant("generate", MODEL, *DRAW, "--quantization", "fp8")


def test_what_a_pipeline_s_processor_refuses_is_a_mistake(omni_quant):
    Image.new("RGB", (32, 32)).save("small.png")
    outcome = omni_quant("generate", MODEL, *DRAW, "--image", "small.png")
    assert outcome.code == 2 and "Image too small" in outcome.err


def test_a_prompt_s_control_characters_stay_out_of_the_terminal(omni_quant):
    outcome = omni_quant(
        "compare", MODEL, "--prompt", "red\x1b[2J", *DRAW[2:], "--quantization", "int8", "--max-lpips", 1
    )
    assert r"red\x1b[2J" in outcome.out and "\x1b[2J" not in outcome.out + outcome.err


def test_a_closed_pipe_is_no_error(monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["inspect", str(MODEL), "--quantization", "fp8"]) == 0
    assert not capsys.readouterr().err


def test_compare_takes_a_dtype_a_device_and_none(omni_quant):
    flags = ("--quantization", "none", "int8", "--baseline", "dense.safetensors", "--device", "CPU", "--overwrite")
    data = json.loads(omni_quant("compare", MODEL, *DRAW, *flags, "--dtype", "float32", "--json").out)
    assert [(run["label"], run["device"]) for run in (data["baseline"], *data["runs"])] == [
        ("FP32", "CPU"),
        ("int8", "CPU"),
    ]
    assert "made with dtype 'float32'" in omni_quant("compare", MODEL, *DRAW, *flags).err


def test_the_version_is_the_project_s(omni_quant, pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    assert omni_quant("--version") == (0, f"{project['version']}\n", "")
