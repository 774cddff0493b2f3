import json
import shutil
from pathlib import Path

import pytest

from diffusers_omni_quant import export_gguf, report
from diffusers_omni_quant.pipeline.opening import load_pipeline
from tests.support.shallow import SHALLOW


def test_a_file_shows_its_family_types_and_size(omni_quant):
    export_gguf(SHALLOW, "[red]mini.gguf", quant_type="Q4_K")
    data = json.loads(omni_quant("inspect", "[red]mini.gguf", "--json").out)
    assert data["bytes"] == Path("[red]mini.gguf").stat().st_size
    text = omni_quant("inspect", "[red]mini.gguf").out
    assert "[red]mini.gguf: FLUX.2" in text and "Q4_K" in text


def test_a_plan_needs_no_weights_and_predicts_the_loaded_size(omni_quant):
    shutil.copytree(SHALLOW, "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    planned = json.loads(omni_quant("inspect", "configs", "--quantization", "Q4_K_M", "--json").out)
    for name, loaded in report(load_pipeline(SHALLOW, "Q4_K_M")).to_dict()["components"].items():
        assert planned["components"][name]["bytes"] == pytest.approx(loaded["bytes"], rel=0.001)


@pytest.mark.parametrize(
    ("gpu", "host", "verdict"),
    [("8GiB", "1GiB", "All of it fits"), ("5MiB", "1GiB", "wait in CPU memory"), ("5MiB", "1KiB", "--offload-folder")],
)
def test_a_plan_says_how_it_would_be_placed(omni_quant, gpu, host, verdict):
    text = omni_quant("inspect", SHALLOW, "--quantization", "fp8", "--gpu-memory", gpu, "--host-memory", host)
    assert verdict in " ".join(text.out.split())


def test_the_lines_to_paste_run(omni_quant):
    shutil.copytree(SHALLOW, "it's [b] here")
    data = json.loads(
        omni_quant("inspect", "it's [b] here", "--quantization", "int8", "--gpu-memory", "8GiB", "--json").out
    )
    exec(data["code"], names := {})
    assert report(names["pipe"]).components["transformer"].method == "omni_int8"


def test_a_quantized_folder_reads_well_in_80_columns(omni_quant, monkeypatch):
    assert omni_quant("quantize", SHALLOW, "--quantization", "Q4_K_M", "--out", "saved").code == 0
    command = "inspect", "saved", "--gpu-memory", "8GiB", "--host-memory", "8GiB"  # Free memory changes meanwhile.
    wide = omni_quant(*command).out
    monkeypatch.setenv("COLUMNS", "80")
    text = omni_quant(*command).out
    assert max(map(len, text.splitlines())) <= 80
    assert {word for word in text.split() if "─" not in word} <= set(wide.split())
    assert text.count("sensitive layer") == 1 and "omni_gguf" in text and "import diffusers_omni_quant" in text
    assert text.index("double_stream_modulation_img") < text.index("Q4_K ", text.index("transformer:"))
