"""What `push_to_hub` uploads, to a stand-in that then serves it."""

import json
import shutil
from types import SimpleNamespace

import diffusers
import pytest
import torch

from diffusers_omni_quant import pipeline_config, quantize
from diffusers_omni_quant.layers import packed_layers
from tests.support import modular
from tests.support.hub import hub  # noqa: F401
from tests.support.pipelines import build_pipeline, picture
from tests.support.recorded import assert_same

REPO = "me/int8"
CALLERS = ("utils.hub_utils", "models.modeling_utils", "pipelines.pipeline_utils", "modular_pipelines.modular_pipeline")


@pytest.fixture(params=["push_to_hub", "save_pretrained"])
def push(request, hub, monkeypatch, tmp_path):  # noqa: F811
    """Uploads in one of the two ways, removes every local copy, and gives the repository's folder."""
    uploaded, local = tmp_path / "uploaded", tmp_path / "local"

    def upload(repo_id, folder_path, **_):
        hub.add(repo_id, shutil.copytree(folder_path, uploaded))

    def push(owner):
        if request.param == "push_to_hub":
            owner.push_to_hub(REPO)
        else:
            owner.save_pretrained(str(local / "copy"), push_to_hub=True, repo_id=REPO)
        shutil.rmtree(local, ignore_errors=True)
        for file in uploaded.rglob("*.json"):
            assert str(tmp_path) not in file.read_text(), file
        return uploaded

    monkeypatch.setattr("diffusers.utils.hub_utils.upload_folder", upload)
    for module in CALLERS:
        monkeypatch.setattr(f"diffusers.{module}.create_repo", lambda name, **_: SimpleNamespace(repo_id=name))
    return push


def check_model(loaded, pushed, folder):
    assert packed_layers(loaded)
    assert_same(loaded.state_dict(), pushed.state_dict())
    assert "diffusers_omni_quant" in json.dumps(json.loads((folder / "config.json").read_text())["quantization_config"])


def test_a_pipeline(push, tmp_path):
    build_pipeline("klein").save_pretrained(source := tmp_path / "local/dense")
    pipe = diffusers.DiffusionPipeline.from_pretrained(source, quantization_config=pipeline_config("int8"))
    expected, folder = picture(pipe), push(pipe)
    loaded = diffusers.DiffusionPipeline.from_pretrained(REPO)
    assert torch.equal(picture(loaded), expected)
    for name in ("transformer", "text_encoder"):
        check_model(getattr(loaded, name), getattr(pipe, name), folder / name)


def test_a_model(push):
    folder = push(model := quantize(build_pipeline("klein").transformer, "Q8_0"))
    check_model(type(model).from_pretrained(REPO), model, folder)


def test_a_modular_pipeline(push, tmp_path):
    modular.save(modular.anima, source := tmp_path / "local/dense")
    pipe = diffusers.ModularPipeline.from_pretrained(str(source))
    pipe.load_components(dtype=torch.float32, quantization_config=pipeline_config("int8"))
    folder, loaded = push(pipe), diffusers.ModularPipeline.from_pretrained(REPO)
    loaded.load_components(dtype=torch.float32)
    assert all(getattr(loaded, name) is not None for name in loaded.pretrained_component_names)
    for name in ("transformer", "text_encoder"):
        check_model(getattr(loaded, name), getattr(pipe, name), folder / name)
