"""Each family's real pipeline class makes the picture that plain diffusers makes from the same values."""

import diffusers
import pytest
import torch
from diffusers import Flux2Pipeline, PipelineQuantizationConfig

from diffusers_omni_quant import FP8Config, GGUFConfig, miniature, pipeline_config, report
from tests.support.gguf_files import write_gguf
from tests.support.models import relative_error
from tests.support.pipelines import PIPELINES, picture
from tests.support.published import careful, formats, gguf_entries, mmproj_entries


@pytest.mark.parametrize("name", PIPELINES)
def test_gguf_files_for_every_large_component(name, saved_pipeline, tmp_path):
    kind, folder = saved_pipeline(name)
    twin, configs = kind.from_pretrained(folder, dtype=torch.float32), {}
    for component, family in PIPELINES[name][1].items():
        model = getattr(twin, component)
        entries, expected = gguf_entries(family, model, careful("Q8_0"))
        configs[component] = GGUFConfig(write_gguf(tmp_path / component / "model.gguf", entries))
        if family == "qwen2_5_vl" and name != "qwen_image":
            entries, vision = mmproj_entries(model)
            write_gguf(tmp_path / component / "mmproj-Q8_0.gguf", entries)
            expected |= vision
        model.load_state_dict(expected, strict=False)
    settings = PipelineQuantizationConfig(quant_mapping=configs)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32, quantization_config=settings)
    assert type(pipeline) is kind
    for component in configs:
        assert formats(getattr(pipeline, component)), component
    wanted = picture(twin)
    assert relative_error(picture(pipeline), wanted) < relative_error(picture(twin, "green square"), wanted) / 10


@pytest.mark.parametrize("name", PIPELINES)
def test_online_fp8_in_bfloat16(name, saved_pipeline, device):
    kind, folder = saved_pipeline(name)
    dense, quantized = (
        kind.from_pretrained(folder, dtype=torch.bfloat16, quantization_config=settings).to(device)
        for settings in (None, pipeline_config("fp8"))
    )
    methods = {component: entry.method for component, entry in report(quantized).components.items()}
    assert methods == {component: None if component == "vae" else "omni_fp8" for component in methods}
    assert 0 < relative_error(picture(quantized), picture(dense)) < 0.1


@pytest.mark.parametrize(("encoder", "transformer"), [("fp8", "gguf"), ("fp8", None), (None, "fp8")])
def test_the_trained_miniature_keeps_its_picture(encoder, transformer, miniature_gguf, device):
    configs = {"fp8": FP8Config(), "gguf": GGUFConfig(miniature_gguf)}
    mapping = {name: configs[key] for name, key in (("text_encoder", encoder), ("transformer", transformer)) if key}
    dense, quantized = (
        Flux2Pipeline.from_pretrained(miniature.PATH, dtype=torch.bfloat16, quantization_config=settings).to(device)
        for settings in (None, PipelineQuantizationConfig(quant_mapping=mapping))
    )
    wanted, actual = (picture(p, max_sequence_length=512, **miniature.SETTINGS) for p in (dense, quantized))
    assert 0 < relative_error(actual, wanted) < 0.1
