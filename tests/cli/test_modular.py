"""Every command, on folders that have only a modular index."""

import json
import shutil
from pathlib import Path

import av
import pytest
from PIL import Image

from tests.cli.conftest import DRAW
from tests.support import modular
from tests.support.hub import hub  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*stays unquantized")
SMALL = ("--prompt", "a red fox", "--height", 32, "--width", 32, "--steps", 2, "--quantization", "int8", "--json")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    modular.save(modular.trained, path := tmp_path_factory.mktemp("modular"))
    assert not (path / "model_index.json").exists()
    return path


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (modular.flux3, ("--set", "text_encoder_out_layers=[1, 2]", "--set", "negative_prompt=blur")),
        (modular.anima, ("--guidance", 2)),
        (modular.minimax_h3, ("--set", "num_frames=124")),
    ],
)
def test_a_family_with_no_other_pipeline_runs_end_to_end(omni_quant, monkeypatch, make, flags):
    modular.save(make, "model")
    modular.stand_in_for_processors(monkeypatch)
    outcome = omni_quant("generate", "model", *SMALL, *flags)
    assert outcome.code == 0, outcome.err
    result = json.loads(outcome.out)
    assert result["report"]["components"]["transformer"]["method"] == "omni_int8"
    if make is modular.minimax_h3:
        with av.open(result["file"]) as video:
            assert video.streams.video[0].frames == 124
            assert sum(frame.samples for frame in video.decode(audio=0)) > 5 * video.streams.audio[0].rate
    else:
        assert Image.open(result["file"]).size == (32, 32)


def test_a_modular_folder_draws_what_the_standard_one_does(drawn, folder):
    assert drawn("--quantization", "int8", model=folder) == drawn("--quantization", "int8") != drawn(model=folder)


@pytest.mark.parametrize("flags", [("int8",), ("Q4_K_M", "--calibrate", "prompts.txt", *DRAW[2:])])
def test_what_quantize_saves_stands_alone(omni_quant, drawn, folder, flags):
    Path("prompts.txt").write_text("a red circle on blue")
    modular.save(modular.trained, "source")
    outcome = omni_quant("quantize", "source", "--out", "saved", "--quantization", *flags)
    assert outcome.code == 0, outcome.err
    shutil.rmtree("source")
    components = json.loads(omni_quant("generate", "saved", *DRAW, "--json").out)["report"]["components"]
    assert components["transformer"]["method"] == ("omni_int8" if flags[0] == "int8" else "omni_gguf")
    if flags[0] == "int8":
        assert drawn(model="saved") == drawn("--quantization", "int8", model=folder)


def test_an_uploaded_folder_loads_its_own_weights_and_then_works_offline(omni_quant, drawn, folder, hub):  # noqa: F811
    for method, name in (("int8", "upload"), ("Q4_0", "out")):
        assert omni_quant("quantize", folder, "--quantization", method, "--out", "out").code == 0
        Path("out").rename(name)
    hub.add("me/int8", Path("upload").absolute())
    assert drawn(model="me/int8") == (expected := drawn(model="upload")) != drawn(model="out")
    hub.down, asked = True, len(hub.requests)
    assert drawn(model="me/int8") == expected and all(each.file is None for each in hub.requests[asked:])


def test_inspect_compare_and_export_take_it(omni_quant, folder):
    inspected = omni_quant("inspect", folder, "--quantization", "int8")
    assert inspected.code == 0 and "ModularPipeline" in inspected.out and "INT8" in inspected.out
    compared = omni_quant("compare", folder, *DRAW, "--quantization", "int8", "--out", "compared")
    assert compared.code == 0, compared.err
    (run,) = json.loads(Path("compared/comparison.json").read_text())["runs"]
    assert 25 < run["scores"][0]["psnr"] < 100
    assert omni_quant("quantize", folder, "--quantization", "Q8_0", "--out", "a.gguf").code == 0


def test_a_call_that_needs_an_absent_component_names_it(omni_quant):
    modular.save(modular.trained, "model", without=["text_encoder"])
    outcome = omni_quant("generate", "model", *DRAW, "--quantization", "int8")
    assert outcome.code == 2 and "needs text_encoder" in outcome.err
