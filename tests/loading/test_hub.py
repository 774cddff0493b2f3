"""What is, and is not, requested from the Hub."""

import inspect
import json
import shutil

import diffusers
import pytest
import torch
from huggingface_hub import constants
from transformers import Mistral3ForConditionalGeneration

from diffusers_omni_quant import FP8Config, GGUFConfig, pipeline_config, report
from diffusers_omni_quant.reporting.preview import describe_file, preview
from tests.support.models import build
from tests.support.pipelines import picture
from tests.support.published import formats, fp8_tensors, publish, write_safetensors
from tests.support.shallow import OUT_LAYERS

BASE, FILES = "maker/base", "quantizer/base-GGUF"


@pytest.fixture
def settings(hub, miniature_copy, miniature_gguf):
    hub.add(BASE, miniature_copy)
    hub.add(FILES, miniature_gguf.parent)
    return pipeline_config({"text_encoder": FP8Config(), "transformer": GGUFConfig(f"{FILES}:q8_0")})


def weights_requested(hub):
    """The components for whose weights anything was sent, even a HEAD request."""
    return {r.file.partition("/")[0] for r in hub.requests if r.repo == BASE and str(r.file).endswith(".safetensors")}


@pytest.mark.parametrize(
    "kind", ["Flux2Pipeline", "DiffusionPipeline", "AutoPipelineForText2Image", "AutoPipelineForImage2Image"]
)
def test_the_shards_that_a_file_replaces_are_never_requested(kind, hub, settings):
    dtype = {"transformer": torch.bfloat16, "default": torch.float32}
    pipeline = getattr(diffusers, kind).from_pretrained(BASE, quantization_config=settings, dtype=dtype)
    assert weights_requested(hub) == {"text_encoder", "vae"}
    assert hub.downloads(FILES) == {"miniature-Q8_0.gguf"}
    assert (pipeline.transformer.dtype, pipeline.text_encoder.dtype) == (torch.bfloat16, torch.float32)
    assert set(formats(pipeline.transformer).values()) == {"Q8_0"}


def test_optional_components_such_as_wans_transformers_are_not_downloaded_either(hub, saved_pipeline, tmp_path):
    hub.add(BASE, saved_pipeline("wan")[1])
    for layers, noise in ((1, "HighNoise"), (2, "LowNoise")):
        publish("wan", build("wan", num_layers=layers), tmp_path / f"files/{noise}/wan-Q8_0.gguf")
    hub.add(FILES, tmp_path / "files")
    configs = {"transformer": GGUFConfig(f"{FILES}/HighNoise:Q8_0"), "transformer_2": GGUFConfig(f"{FILES}/LowNoise")}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(BASE, quantization_config=pipeline_config(configs))
    assert formats(pipeline.transformer) and formats(pipeline.transformer_2)
    assert weights_requested(hub) == {"text_encoder", "vae"}


def test_an_fp8_file_on_the_hub_replaces_the_shards_too(hub, settings, miniature_copy, tmp_path):
    model = diffusers.Flux2Transformer2DModel.from_pretrained(miniature_copy / "transformer")
    (tmp_path / "files").mkdir()
    write_safetensors(tmp_path / "files/base-fp8.safetensors", *fp8_tensors("flux2", model, "header"))
    hub.add("maker/base-fp8", tmp_path / "files")
    settings = pipeline_config({"method": "fp8", "weights": "maker/base-fp8"})
    pipeline = diffusers.DiffusionPipeline.from_pretrained(BASE, quantization_config=settings)
    assert set(formats(pipeline.transformer).values()) == {"FP8"}
    assert weights_requested(hub) == {"text_encoder", "vae"}


def test_with_files_for_both_only_the_vae_is_downloaded(hub, settings, miniature_copy, miniature_gguf, tmp_path):
    encoder = Mistral3ForConditionalGeneration.from_pretrained(miniature_copy / "text_encoder")
    publish("mistral3", encoder, tmp_path / "private/mistral.gguf")
    configs = {"text_encoder": GGUFConfig(tmp_path / "private"), "transformer": GGUFConfig(miniature_gguf)}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(BASE, quantization_config=pipeline_config(configs))
    assert weights_requested(hub) == {"vae"}
    assert not any(str(tmp_path) in request.user_agent for request in hub.requests)
    assert picture(pipeline.to(torch.float32), **OUT_LAYERS).isfinite().all()


@pytest.fixture
def modular_index(miniature_copy):
    index = json.loads((miniature_copy / "model_index.json").read_text())
    for name, entry in index.items():
        if not name.startswith("_"):
            entry.append({"pretrained_model_name_or_path": BASE, "subfolder": name, "type_hint": entry[:2]})
    index |= {"_class_name": "Flux2ModularPipeline", "_blocks_class_name": "Flux2AutoBlocks"}
    (miniature_copy / "modular_model_index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("form", ["dict", "pipeline config", "at from_pretrained"])
def test_modular_pipeline(form, hub, settings, modular_index):
    early = {"quantization_config": settings} if form == "at from_pretrained" else {}
    late = {} if early else {"quantization_config": settings.quant_mapping if form == "dict" else settings}
    pipeline = diffusers.ModularPipeline.from_pretrained(BASE, **early)
    pipeline.load_components(dtype={"default": torch.float32}, device_map={"transformer": "cpu"}, **late)
    assert weights_requested(hub) == {"text_encoder", "vae"}
    arguments = {"prompt": "a red circle", "height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt"}
    arguments |= OUT_LAYERS
    actual = pipeline(**arguments, max_sequence_length=32, generator=torch.Generator().manual_seed(0), output="images")
    plain = diffusers.DiffusionPipeline.from_pretrained(BASE, quantization_config=settings, dtype=torch.float32)
    assert torch.allclose(actual, picture(plain, "a red circle", **OUT_LAYERS), atol=1e-3)


@pytest.mark.parametrize("kind", ["DiffusionPipeline", "ModularPipeline"])
def test_force_download_fetches_each_named_file_once(kind, hub, settings, modular_index, miniature_copy, tmp_path):
    encoder = Mistral3ForConditionalGeneration.from_pretrained(miniature_copy / "text_encoder")
    publish("mistral3", encoder, tmp_path / "encoder/mistral.gguf")
    hub.add("quantizer/encoder", tmp_path / "encoder")
    configs = pipeline_config({**settings.quant_mapping, "text_encoder": GGUFConfig("quantizer/encoder")})
    options = {"quantization_config": configs, "force_download": True}
    if kind == "ModularPipeline":
        diffusers.ModularPipeline.from_pretrained(BASE).load_components(**options)
    else:
        diffusers.DiffusionPipeline.from_pretrained(BASE, **options)
    fetched = [r.file for r in hub.requests if r.method == "GET" and str(r.file).endswith(".gguf") and not r.partial]
    assert sorted(fetched) == ["miniature-Q8_0.gguf", "mistral.gguf"]


def test_modular_pipeline_raises_where_diffusers_would_only_log(settings, modular_index):
    pipeline = diffusers.ModularPipeline.from_pretrained(BASE)
    with pytest.raises(ValueError, match="Did you mean 'transformer'"):
        pipeline.load_components(quantization_config={"transformr": FP8Config()})
    with pytest.raises(OSError, match="Q8_0"):
        pipeline.load_components(quantization_config={"transformer": GGUFConfig(f"{FILES}/absent.gguf")})


def test_modular_pipeline_loads_only_the_components_that_are_asked_for(hub, settings, modular_index):
    pipeline = diffusers.ModularPipeline.from_pretrained(BASE)
    pipeline.load_components("transformer", quantization_config=settings)
    assert formats(pipeline.transformer) and pipeline.text_encoder is None
    assert weights_requested(hub) == set()


def test_modular_pipeline_skips_what_a_workflow_does_not_use(hub, settings, modular_index, monkeypatch):
    pipeline = diffusers.ModularPipeline.from_pretrained(BASE)
    if "workflow" not in inspect.signature(pipeline.load_components).parameters:
        pytest.skip("this diffusers loads no workflows")
    decoding = pipeline.blocks.sub_blocks["decode"]
    monkeypatch.setattr(type(pipeline.blocks), "get_workflow", lambda blocks, name: decoding)
    pipeline.load_components(workflow="decode", quantization_config=settings)
    assert weights_requested(hub) == {"vae"}
    # A file's header tells whether it also holds a component that is wanted.
    assert all(each.partial for each in hub.requests if (each.repo, each.method) == (FILES, "GET") and each.file)


def test_a_variant_is_downloaded_in_place_of_the_plain_weights(hub, settings, miniature_copy):
    shutil.copy(*(miniature_copy / f"text_encoder/model{part}.safetensors" for part in ("", ".fp16")))
    diffusers.DiffusionPipeline.from_pretrained(BASE, quantization_config=settings, variant="fp16")
    weights = {name for name in hub.downloads(BASE) if name.endswith(".safetensors")}
    assert weights == {"text_encoder/model.fp16.safetensors", "vae/diffusion_pytorch_model.safetensors"}


def test_token_cache_dir_and_revision(hub, settings, miniature_copy, miniature_gguf, tmp_path):
    del hub.revisions[BASE]
    hub.add(BASE, miniature_copy, revision="v2", token="hf_key")
    hub.add(FILES, miniature_gguf.parent, token="hf_key")
    options = {"quantization_config": settings, "revision": "v2", "cache_dir": tmp_path / "elsewhere"}
    with pytest.raises(OSError):
        diffusers.DiffusionPipeline.from_pretrained(BASE, **options)
    diffusers.DiffusionPipeline.from_pretrained(BASE, token="hf_key", **options)
    assert not any("v2" in request.url for request in hub.requests if request.repo == FILES)
    assert list((tmp_path / "elsewhere").rglob("*.gguf"))
    assert not list((tmp_path / "hub-cache").rglob("snapshots"))


@pytest.mark.parametrize("how", ["local_files_only", "offline mode"])
def test_a_second_load_needs_no_network(how, hub, settings, monkeypatch):
    first = diffusers.DiffusionPipeline.from_pretrained(BASE, quantization_config=settings, dtype=torch.float32)
    hub.requests.clear()
    hub.down = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", how == "offline mode")
    second = diffusers.DiffusionPipeline.from_pretrained(
        BASE, quantization_config=settings, dtype=torch.float32, local_files_only=how == "local_files_only"
    )
    assert not hub.requests
    assert torch.equal(picture(first, **OUT_LAYERS), picture(second, **OUT_LAYERS))


def test_an_absent_type_lists_the_candidates_before_any_weight_is_downloaded(hub, settings):
    settings = pipeline_config({"text_encoder": "fp8", "transformer": GGUFConfig(f"{FILES}:Q4_K_M")})
    with pytest.raises((ValueError, OSError), match=r"miniature-Q8_0\.gguf"):
        diffusers.DiffusionPipeline.from_pretrained(BASE, quantization_config=settings)
    assert weights_requested(hub) == set()


def test_preview_gives_the_report_of_the_load_without_its_downloads(hub, settings, tmp_path, device):
    foreseen = preview(BASE, settings).components
    assert not [path for path in (tmp_path / "hub-cache").rglob("*") if path.suffix in (".gguf", ".safetensors")]
    pipeline = diffusers.DiffusionPipeline.from_pretrained(BASE, quantization_config=settings, dtype=torch.bfloat16)
    for name, actual in report(pipeline.to(device)).components.items():
        assert foreseen[name].layers == actual.layers
        assert foreseen[name].bytes == pytest.approx(actual.bytes, rel=0.01)


def test_describe_file_reads_only_the_header(hub, tmp_path):
    model, folder = build("flux2", num_layers=4), tmp_path / "files"
    publish("flux2", model, folder / "m.gguf", "Q6_K")
    write_safetensors(folder / "m.safetensors", *fp8_tensors("flux2", model, "comfy_quant"))
    hub.add(FILES, folder)
    for name, kind in (("m.gguf", "Q6_K"), ("m.safetensors", "FP8")):
        hub.requests.clear()
        found, size = describe_file(f"{FILES}/{name}"), (folder / name).stat().st_size
        assert (found["family"], found["bytes"], found["parameters"]) == ("FLUX.2", size, model.num_parameters())
        assert found["types"][kind]["tensors"] == 4 * 8 + 2 * 2
        assert sum(request.bytes_sent for request in hub.requests) < size / 2


@pytest.mark.parametrize("form", [dict, pipeline_config])
def test_modular_pipeline_hands_another_library_s_config_to_diffusers(form, settings, modular_index, monkeypatch):
    pipeline, theirs, handed = diffusers.ModularPipeline.from_pretrained(BASE), diffusers.GGUFQuantizationConfig(), {}
    spec_class = type(pipeline._component_specs["transformer"])
    load = spec_class.load

    def record(spec, quantization_config=None, **kwargs):
        handed[spec.name] = quantization_config
        return load(
            spec, **kwargs | ({"quantization_config": quantization_config} if spec.name == "text_encoder" else {})
        )

    monkeypatch.setattr(spec_class, "load", record)
    pipeline.load_components(quantization_config=form({"default": FP8Config(), "transformer": theirs}))
    assert handed["transformer"] is theirs
    assert formats(pipeline.text_encoder) and not formats(pipeline.transformer)


def test_a_setting_with_only_another_library_s_config_can_be_planned(settings):
    mapping = {"transformer": diffusers.GGUFQuantizationConfig()}
    for spec in (mapping, diffusers.PipelineQuantizationConfig(quant_mapping=mapping)):
        assert preview(BASE, spec).components["transformer"].method is None
