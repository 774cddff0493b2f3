import functools
import shutil

import pytest
import torch
from diffusers import Flux2Transformer2DModel

from diffusers_omni_quant import GGUFConfig
from tests.support.gguf_files import write_gguf
from tests.support.hub import hub  # noqa: F401 (a fixture)
from tests.support.pipelines import build_pipeline
from tests.support.published import config_only, publish
from tests.support.shallow import SHALLOW


@pytest.fixture
def load_entries(tmp_path):
    """Writes `entries` as a GGUF file, and loads it in float32 from a folder that holds only `model`'s config."""

    def load(model, entries, metadata=None, **options):
        config = GGUFConfig(write_gguf(tmp_path / "model.gguf", entries, metadata), **options)
        folder = config_only(model, tmp_path / "base")
        return type(model).from_pretrained(folder, quantization_config=config, dtype=torch.float32)

    return load


@pytest.fixture(scope="session")
def saved_pipeline(tmp_path_factory):
    """`saved_pipeline("klein")` gives a small pipeline's class and folder. Do not write to it."""

    @functools.cache
    def save(name):
        pipeline, folder = build_pipeline(name), tmp_path_factory.mktemp(name)
        pipeline.save_pretrained(folder)
        return type(pipeline), folder

    return save


@pytest.fixture(scope="session")
def miniature_gguf(tmp_path_factory):
    """The miniature's transformer as a Q8_0 file, alone in its folder."""
    path = tmp_path_factory.mktemp("published") / "miniature-Q8_0.gguf"
    publish("flux2", Flux2Transformer2DModel.from_pretrained(SHALLOW, subfolder="transformer"), path)
    return path


@pytest.fixture
def miniature_copy(tmp_path):
    return shutil.copytree(SHALLOW, tmp_path / "miniature", ignore=shutil.ignore_patterns("__*"))


@pytest.fixture
def weightless(miniature_copy):
    """The miniature without its weights: an error that is raised here comes before any is read."""
    for path in miniature_copy.rglob("*.safetensors"):
        path.unlink()
    return miniature_copy
