"""Models that were saved in each format version open for good. Each sample has a fused adapter too."""

from pathlib import Path

import diffusers
import pytest
import safetensors.torch
import torch
import transformers

from diffusers_omni_quant.hosts.configs import FORMAT_VERSION
from diffusers_omni_quant.loader import packed_layers
from tests.support.models import main_output, relative_error

HOSTS = {"transformer": diffusers.Flux2Transformer2DModel, "encoder": transformers.AutoModel}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("backend", ["fp8", "gguf"])
@torch.no_grad()
def test_a_sample_gives_the_output_that_it_gave_when_saved(version, host, backend):
    folder = Path(__file__).parent / f"v{version}" / f"{host}_{backend}"
    arguments = safetensors.torch.load_file(folder / "call.safetensors")
    expected = arguments.pop("output")
    model = HOSTS[host].from_pretrained(folder, dtype=torch.float32).cpu()
    assert packed_layers(model)
    assert relative_error(main_output(model(**arguments)), expected) < 1e-4
