import functools
import json
import shutil
from contextlib import nullcontext

import diffusers
import pytest
import torch

from diffusers_omni_quant import GGUFConfig, export_gguf, report
from tests.support.shallow import SHALLOW

from .subjects import BACKENDS, draw, load_miniature, offload


def reload(subject, folder, **options):
    return type(subject.model).from_pretrained(folder, dtype=torch.float32, **options).to(subject.device)


def test_shards_reload_identically_without_quantizing_again(subject, tmp_path, monkeypatch):
    subject.model.save_pretrained(tmp_path, max_shard_size="500KB")
    assert len(list(tmp_path.glob("*-of-*.safetensors"))) > 1
    text = (tmp_path / "config.json").read_text()
    assert json.loads(text)["quantization_config"]["format_version"] == 2
    assert str(tmp_path.parent) not in text

    monkeypatch.delattr("diffusers_omni_quant.formats.eight_bit.round_weight")
    reloaded, info = type(subject.model).from_pretrained(tmp_path, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(subject.check(reloaded.to(subject.device)), subject.run())
    assert report(reloaded).to_dict() == report(subject.model).to_dict()


def test_a_fused_adapter_is_saved(subject, tmp_path):
    plain = subject.run()
    subject.load_lora()
    subject.each_pipeline("fuse_lora", lora_scale=0.8)
    subject.each_pipeline("unload_lora_weights")
    subject.model.save_pretrained(tmp_path)
    reloaded = reload(subject, tmp_path, device_map=str(subject.device))
    assert torch.equal(subject.check(reloaded, unlike=plain), subject.run())


def test_attached_adapters_are_refused(make_subject, tmp_path):
    subject = make_subject("flux2", "fp8")
    subject.load_lora()
    with pytest.raises(ValueError, match="unload_lora_weights"):
        subject.model.save_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["flux2", "mistral3"])
@pytest.mark.parametrize("mode", ["model", "block", "leaf", "sequential", "block_disk"])
def test_an_offloaded_model_is_saved_whole_or_refused(make_subject, tmp_path, name, mode):
    subject = make_subject(name, "fp8")
    offload(subject.model, mode, subject.device, tmp_path / "offloaded")
    if mode in ("sequential", "block_disk"):
        with pytest.raises(ValueError, match="before offloading"):
            subject.model.save_pretrained(tmp_path)
    else:
        subject.model.save_pretrained(tmp_path)
        subject.check(reload(subject, tmp_path))


@pytest.mark.parametrize("name", ["flux2", "mistral3"])
def test_a_newer_format_is_refused_by_name(make_subject, tmp_path, name):
    subject = make_subject(name, "fp8")
    subject.model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] |= {"format_version": 3, "a_later_option": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="format version 3"):
        reload(subject, tmp_path)


@pytest.mark.parametrize("name", ["flux2", "mistral3"])
@pytest.mark.parametrize("backend", ["fp8", "gguf"])
def test_saving_over_the_source_loses_nothing(make_subject, loud_checkpoint, tmp_path, name, backend):
    subject = make_subject(name, backend)
    shutil.copytree(loud_checkpoint(name)[1], tmp_path, dirs_exist_ok=True)
    model, expected = reload(subject, tmp_path, quantization_config=BACKENDS[backend]()), subject.run()
    for shard_size in ("500KB", "1GB", "1GB", "500KB", "700KB"):
        model.save_pretrained(tmp_path, max_shard_size=shard_size)
        assert torch.equal(subject.run(model), expected)
        model = reload(subject, tmp_path)
    assert torch.equal(subject.run(model), expected)


@pytest.mark.parametrize("backend", ["fp8", "gguf"])
def test_a_pipeline_saved_over_its_source_loses_nothing(device, tmp_path, backend):
    """In the stored dtype, the VAE's tensors are still mapped from the file that is being replaced."""
    shutil.copytree(SHALLOW, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__*"))
    pipeline = load_miniature(backend, tmp_path, dtype=torch.bfloat16)
    vae = {key: value.clone() for key, value in pipeline.vae.state_dict().items()}
    pipeline.save_pretrained(tmp_path)
    assert not any(str(tmp_path) in path.read_text() for path in tmp_path.rglob("*.json"))
    reloaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path, dtype=torch.bfloat16)
    for one in (pipeline, reloaded):
        assert all(torch.equal(value, vae[key]) for key, value in one.vae.state_dict().items())
    assert torch.equal(draw(reloaded.to(device)), draw(pipeline.to(device)))


@pytest.mark.parametrize("config", [None, GGUFConfig(quant_type="Q8_0")], ids=["dense", "quantized"])
@pytest.mark.parametrize("mode", ["block", "sequential", "block_disk", "fused projections"])
def test_a_model_in_any_state_exports_the_same_file_or_none(config, mode, checkpoint, tmp_path):
    kind, folder = checkpoint("flux2")
    model = kind.from_pretrained(folder, quantization_config=config)
    export = functools.partial(export_gguf, model, tmp_path / "m.gguf", quant_type=None if config else "Q8_0")
    expected = export().read_bytes()
    if mode == "fused projections":
        model.fuse_qkv_projections()
    else:
        offload(model, mode, torch.device("cpu"), tmp_path / "offloaded")
    with pytest.raises(ValueError, match="offloading") if mode in ("sequential", "block_disk") else nullcontext():
        export(overwrite=True)
    assert (tmp_path / "m.gguf").read_bytes() == expected
