"""Inputs that are wrong in ways that their shapes do not show never give a model."""

import json
import shutil

import diffusers
import pytest
import safetensors.torch
import torch

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config, export_gguf, pipeline_config, report
from diffusers_omni_quant.common.errors import InputError
from diffusers_omni_quant.loading.supply import Supply
from tests.support.gguf_files import write_gguf
from tests.support.models import build, run
from tests.support.published import careful, config_only, fp8_tensors, gguf_entries, write_safetensors

QKV = "double_blocks.0.img_attn.qkv"
HOSTS = pytest.mark.parametrize("name", ["flux2", "qwen3"])


@pytest.fixture(scope="module")
def flux2():
    return build("flux2", num_layers=1, num_single_layers=1)


@pytest.fixture
def load_file(flux2, tmp_path):
    def load(path):
        config = GGUFConfig(path) if str(path).endswith(".gguf") else FP8Config(weights=path)
        return type(flux2).from_pretrained(config_only(flux2, tmp_path / "base"), quantization_config=config)

    return load


@pytest.fixture
def saved(checkpoint, tmp_path):
    """Saves a quantized model, lets `edit` change its config and tensors, and loads it again."""

    def reload(name, config, edit):
        kind, folder = checkpoint(name)
        kind.from_pretrained(folder, quantization_config=config).save_pretrained(tmp_path)
        (weights,), path = tmp_path.glob("*.safetensors"), tmp_path / "config.json"
        settings, tensors = json.loads(path.read_text()), safetensors.torch.load(weights.read_bytes())
        edit(settings["quantization_config"], tensors)
        path.write_text(json.dumps(settings))
        safetensors.torch.save_file(tensors, weights, {"format": "pt"})
        return kind.from_pretrained(tmp_path)

    return reload


def packed_group(config):
    return next(group for group in config["plan"]["layers"] if group["format"])


def first(tensors, ending):
    return min(key for key in tensors if key.endswith(ending))


def convert(ending, change):
    return lambda config, tensors: tensors.update({(key := first(tensors, ending)): change(tensors[key])})


EDITS = {
    "lacks the key 'absent'": lambda config, _: config.update(plan={"layers": []}),
    "unknown key 'later'": lambda config, _: config.update(later=1),
    "unknown key 'bits'": lambda config, _: packed_group(config).update(bits=3),
    "unknown format 'INT3'": lambda config, _: packed_group(config).update(format="INT3"),
    "unknown product 'int4'": lambda config, _: packed_group(config).update(product="int4"),
    "packs 'nope.x'": lambda config, _: packed_group(config)["names"].append("nope.x"),
    "was edited": lambda config, _: packed_group(config).update(format="FP8"),
    "leaves out 'nope'": lambda config, _: config["plan"]["absent"].update(nope="gone"),
    r"qweight as BF16": convert("qweight", torch.Tensor.bfloat16),
    r"scale as F32": convert(".scale", torch.Tensor.float),
    r"scale as I32 \(\d+, 1\)": convert(".scale", lambda scale: scale[:, None]),
    "scales that are not finite": convert(".scale", lambda scale: torch.full_like(scale, 0x7FC00000)),
}


@pytest.mark.parametrize(
    ("name", "cause"), [*(("flux2", cause) for cause in EDITS), *(("qwen3", c) for c in list(EDITS)[-6:])]
)
def test_an_edited_saved_model_is_refused_by_name(name, cause, saved):
    with pytest.raises(InputError, match=cause):
        saved(name, INT8Config(), EDITS[cause])


@HOSTS
def test_blocks_that_are_read_as_another_type_of_their_size_are_refused_without_a_digest(name, saved):
    def edit(config, _):
        del config["plan"]["digest"]
        packed_group(config).update(format="Q4_0")

    with pytest.raises(InputError, match="scales that are not finite"):
        saved(name, GGUFConfig(quant_type="Q4_K"), edit)


def test_a_note_s_control_characters_stay_out_of_the_terminal(saved):
    model = saved("flux2", FP8Config(), lambda config, _: packed_group(config).update(note="\x1b[31mRED"))
    assert r"\x1b[31mRED" in str(report(model)) and "\x1b" not in str(report(model))


def test_so_do_those_of_a_tensor_s_name(flux2, load_file, tmp_path):
    tensors = fp8_tensors("flux2", flux2, "header")[0] | {"\x1b]0;x\x07.weight": torch.ones(2)}
    with pytest.raises(InputError, match=r"not understood .*: \\x1b\]0;x\\x07"):
        load_file(write_safetensors(tmp_path / "m.safetensors", tensors))


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K"])
def test_a_block_scale_that_is_not_finite(kind, flux2, load_file, tmp_path):
    entries, _ = gguf_entries("flux2", flux2, careful(kind))
    entries[f"{QKV}.weight"][0][300, :2] = (0, 0x7E)
    with pytest.raises(InputError, match=r"to_k\.weight of .*m\.gguf: it has scales that are not finite"):
        load_file(write_gguf(tmp_path / "m.gguf", entries))


def test_a_scaled_file_that_declares_nothing_and_lacks_one_scale(flux2, load_file, tmp_path):
    tensors, _ = fp8_tensors("flux2", flux2, "header")
    del tensors[f"{QKV}.weight_scale"]
    with pytest.raises(InputError, match=f"no scale for {QKV}"):
        load_file(write_safetensors(tmp_path / "m.safetensors", tensors))


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ('{"a": ENTRY, "b": ENTRY}', "a and b overlap"),
        ('{"a": ENTRY, "a": ENTRY}', "'a' is given twice"),
        ('{"__metadata__": {"a": ' + "[" * 40 + "]" * 40 + "}}", "nested more than 32"),
    ],
)
def test_an_ambiguous_header(header, cause, load_file, tmp_path):
    text = header.replace("ENTRY", '{"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}').encode()
    (tmp_path / "m.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    with pytest.raises(InputError, match=cause):
        load_file(tmp_path / "m.safetensors")


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"transformer": "fp8", "transformer": null}', "'transformer' is given twice"), ("[" * 100_000, "nested more")],
    ids=["twice", "deep"],
)
def test_ambiguous_settings(text, cause):
    with pytest.raises(InputError, match=cause):
        pipeline_config(text)


@HOSTS
@pytest.mark.parametrize("outside", ["../shard.safetensors", "/shard.safetensors", r"..\shard.safetensors"])
def test_an_index_that_points_outside_its_folder(name, outside, tmp_path):
    model = build(name)
    model.save_pretrained(tmp_path / "model", max_shard_size="4MB")
    (index,), shard = tmp_path.glob("*/*.index.json"), min(tmp_path.glob("*/*-of-*"))
    shard.rename(tmp_path / "shard.safetensors")
    index.write_text(index.read_text().replace(f'"{shard.name}"', json.dumps(outside)))
    with pytest.raises(InputError, match="outside its folder"):
        type(model).from_pretrained(index.parent, quantization_config=FP8Config())
    if name == "flux2":
        with pytest.raises(InputError, match="outside its folder"):
            export_gguf(index.parent, tmp_path / "m.gguf", quant_type="Q8_0")


@pytest.mark.parametrize("how", ["renamed over", "written over"])
@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "pickle"])
def test_a_file_that_is_replaced_during_a_load(how, safe, flux2, tmp_path, monkeypatch):
    flux2.save_pretrained(tmp_path, safe_serialization=safe)
    (path,), take = tmp_path.glob("diffusion_*"), Supply.take

    def replace_after(*args):
        tensor, other = take(*args), shutil.copy(path, tmp_path / "other")
        other.replace(path) if how == "renamed over" else shutil.copy(other, path)
        return tensor

    monkeypatch.setattr(Supply, "take", replace_after)
    with pytest.raises(InputError, match="changed while it was in use"):
        type(flux2).from_pretrained(tmp_path, quantization_config=FP8Config())


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_of_either_format_with_more_than_tensors(zipped, flux2, tmp_path):
    flux2.save_pretrained(tmp_path / "plain")
    path = config_only(flux2, tmp_path / "pickled") / "diffusion_pytorch_model.bin"
    torch.save(flux2.state_dict() | {"step": 5}, path, _use_new_zipfile_serialization=zipped)
    models = (
        type(flux2).from_pretrained(tmp_path / name, quantization_config=FP8Config()) for name in ("plain", "pickled")
    )
    assert torch.equal(*(run(model, "flux2") for model in models))


@pytest.mark.parametrize(
    ("architecture", "changes", "difference"),
    [
        ("qwen3", {}, None),
        ("granite", {}, "the architecture is 'granite', not 'qwen3'"),
        ("qwen3", {"attention.head_count": 8}, "attention.head_count is 8, not 4"),
        ("qwen3", {"rope.freq_base": 5e5}, "rope.freq_base is 500000, not 10000"),
    ],
)
def test_an_encoder_s_header_that_contradicts_the_config(architecture, changes, difference, tmp_path, recwarn):
    model = build("qwen3", num_hidden_layers=1)
    header = {
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 128,
        "rope.freq_base": 1e4,
    }
    metadata = {f"{architecture}.{key}": value for key, value in (header | changes).items()}
    path = write_gguf(tmp_path / "m.gguf", gguf_entries("qwen3", model, careful("Q8_0"))[0], metadata, architecture)
    type(model).from_pretrained(config_only(model, tmp_path / "base"), quantization_config=GGUFConfig(path))
    heard = [str(warning.message) for warning in recwarn if "may be another model" in str(warning.message)]
    assert [difference in message for message in heard] == ([True] if difference else [])


def test_another_model_s_remote_file_is_refused_before_its_download(hub, load_file, tmp_path):
    path = write_gguf(tmp_path / "files/m.gguf", gguf_entries("wan", build("wan", num_layers=8), careful("Q8_0"))[0])
    hub.add("owner/files", path.parent)
    with pytest.raises(InputError, match="holds a Wan model"):
        load_file("owner/files/m.gguf")
    assert sum(request.bytes_sent for request in hub.requests) < path.stat().st_size / 2


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again_and_then_named(status, hub, flux2, load_file, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.add(
        "owner/files", write_gguf(tmp_path / "files/m.gguf", gguf_entries("flux2", flux2, careful("Q8_0"))[0]).parent
    )
    hub.refusals = [status] * 20
    with pytest.raises(OSError, match=f"status {status}") as raised:
        load_file("owner/files/m.gguf")
    assert "spelling" not in str(raised.value)
    hub.refusals = [status] * 2
    assert isinstance(load_file("owner/files/m.gguf"), diffusers.Flux2Transformer2DModel)
