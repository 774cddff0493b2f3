"""Models that were saved in each format version open for good. Each sample has a fused adapter too."""

import json
from collections import Counter
from pathlib import Path

import diffusers
import pytest
import safetensors.torch
import torch
import transformers

from diffusers_omni_quant.layers import packed_layers
from diffusers_omni_quant.planning.configs import FORMAT_VERSION
from tests.support.models import main_output, relative_error

HOSTS = {"transformer": diffusers.Flux2Transformer2DModel, "encoder": transformers.AutoModel}


SAMPLES = sorted(Path(__file__).parent.glob("v*/*"))


def test_each_version_has_samples():
    configs = (json.loads((folder / "config.json").read_text())["quantization_config"] for folder in SAMPLES)
    versions = Counter(config["format_version"] for config in configs)
    assert versions.keys() == set(range(1, FORMAT_VERSION + 1)) and min(versions.values()) >= 4


@pytest.mark.parametrize("folder", SAMPLES, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
@torch.no_grad()
def test_a_sample_gives_the_output_that_it_gave_when_saved(folder, tmp_path):
    arguments = safetensors.torch.load_file(folder / "call.safetensors")
    expected = arguments.pop("output")
    model = HOSTS[folder.name.partition("_")[0]].from_pretrained(folder, dtype=torch.float32).cpu()
    assert packed_layers(model)
    assert relative_error(main_output(model(**arguments)), expected) < 1e-4
    model.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path, dtype=torch.float32).cpu()
    assert torch.equal(main_output(again(**arguments)), main_output(model(**arguments)))
