"""A model that is given by its files, as ComfyUI keeps them."""

import json

import diffusers
import pytest
import torch

from diffusers_omni_quant import pipeline_config, report
from tests.cli.conftest import DRAW
from tests.support import simulated_gpu
from tests.support.hub import hub  # noqa: F401
from tests.support.published import original_rows, write_safetensors
from tests.support.shallow import SHALLOW


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, pipe = tmp_path_factory.mktemp("my models"), diffusers.DiffusionPipeline.from_pretrained(SHALLOW)
    tensors = {name: getattr(pipe, name).state_dict() for name in ("transformer", "text_encoder", "vae")}
    rows = original_rows("flux2", {name: tensor.numpy() for name, tensor in tensors["transformer"].items()})
    tensors["transformer"] = {name: torch.tensor(array) for name, array in rows.items()}
    tensors["text_encoder"].pop("lm_head.weight")
    return {name: write_safetensors(folder / f"{name}.safetensors", each) for name, each in tensors.items()}


def flags_for(files):
    return [flag for name in ("text_encoder", "vae") for flag in ("--file", f"{name}={files[name]}")]


@pytest.mark.parametrize("quantization", [(), ("--quantization", "int8")])
def test_only_configs_and_tokenizers_are_downloaded_and_only_once(drawn, files, hub, quantization):  # noqa: F811
    hub.add("owner/base", SHALLOW)
    flags, expected = [*flags_for(files), "--base", "owner/base", *quantization], drawn(*quantization)
    assert drawn(*flags, model=files["transformer"]) == expected
    assert hub.downloads() and not [name for name in hub.downloads() if name.endswith(".safetensors")]
    hub.down = True
    assert drawn(*flags, model=files["transformer"]) == expected


def test_the_base_comes_from_the_header_where_that_decides_it(omni_quant, drawn, files, hub, monkeypatch):  # noqa: F811
    outcome = omni_quant("generate", files["transformer"], *DRAW)
    assert outcome.code == 2 and "--base" in outcome.err and "black-forest-labs/FLUX.2-klein-4B" in outcome.err
    from diffusers_omni_quant.families.flux2 import FAMILY

    config = json.loads((SHALLOW / "transformer/config.json").read_text())
    width = config["num_attention_heads"] * config["attention_head_dim"]
    monkeypatch.setitem(FAMILY.bases, "owner/base", {"x_embedder.weight": (width,)})
    hub.add("owner/base", SHALLOW)
    assert drawn(*flags_for(files), model=files["transformer"]) == drawn()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--file", "vae"), "NAME=REF"),
        (("--file", "vea=a.safetensors"), "'vae'"),
        (("--file", "vae=a.safetensors", "--file", "vae=b.safetensors"), "two files"),
        (("--base", "owner/base"), "--base goes with"),
    ],
)
def test_mistakes_are_named(omni_quant, flags, message):
    outcome = omni_quant("generate", SHALLOW, *DRAW, *flags)
    assert outcome.code == 2 and message in outcome.err


@pytest.mark.parametrize("placement", [{}, {"device_map": "auto"}])
def test_a_file_alone_quantizes_nothing(files, placement):
    spec = {"vae": str(files["vae"]), "transformer": {"method": "none", "weights": files["transformer"]}}
    dense = diffusers.DiffusionPipeline.from_pretrained(SHALLOW, dtype=torch.bfloat16)
    with simulated_gpu():
        pipe = diffusers.DiffusionPipeline.from_pretrained(
            SHALLOW, dtype=torch.bfloat16, quantization_config=pipeline_config(spec), **placement
        )
        assert not any(each.method for each in report(pipe).components.values())
        for name in spec:
            actual, expected = (getattr(each, name).state_dict() for each in (pipe, dense))
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)
