import json
import shutil
from pathlib import Path

import pytest

from diffusers_omni_quant import export_gguf, miniature, report
from diffusers_omni_quant.cli import inspect
from diffusers_omni_quant.quality.pipelines import load_pipeline


def test_a_file_shows_its_family_types_and_size(omni_quant):
    export_gguf(miniature.PATH, "[red]mini.gguf", quant_type="Q4_K")
    data = json.loads(omni_quant("inspect", "[red]mini.gguf", "--json").out)
    assert data["bytes"] == Path("[red]mini.gguf").stat().st_size
    text = omni_quant("inspect", "[red]mini.gguf").out
    assert "[red]mini.gguf: FLUX.2" in text and "Q4_K" in text


def test_a_plan_needs_no_weights_and_predicts_the_loaded_size(omni_quant):
    shutil.copytree(miniature.PATH, "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    planned = json.loads(omni_quant("inspect", "configs", "--quantization", "Q4_K_M", "--json").out)
    for name, loaded in report(load_pipeline(miniature.PATH, "Q4_K_M")).to_dict()["components"].items():
        assert planned["components"][name]["bytes"] == pytest.approx(loaded["bytes"], rel=0.001)


@pytest.mark.parametrize(
    ("capacity", "verdict"), [(5e6, "They fit"), (4e6, "With --offload model"), (3e6, "--offload sequential")]
)
def test_a_plan_says_what_this_gpu_needs(omni_quant, monkeypatch, capacity, verdict):
    monkeypatch.setattr(inspect, "_gpu", lambda: ("small card", int(capacity)))
    assert verdict in omni_quant("inspect", miniature.PATH, "--quantization", "fp8").out
