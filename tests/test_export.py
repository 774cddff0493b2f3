"""Exported files, as readers that share no code with this package see them."""

import json

import diffusers
import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from diffusers_omni_quant import FP8Config, GGUFConfig, export_gguf
from diffusers_omni_quant.export import export_safetensors
from tests.support.gguf_files import write_gguf
from tests.support.hub import hub  # noqa: F401 (a fixture)
from tests.support.models import TRANSFORMERS, build, relative_error, run
from tests.support.pipelines import build_pipeline
from tests.support.published import careful, config_only, formats, gguf_entries, original_rows
from tests.support.shallow import SHALLOW

ARCHITECTURES = {"flux1": "flux", "flux2": "flux", "qwen_image": "qwen_image", "z_image": "lumina2", "wan": "wan"}


def contents(path):
    return {t.name: (t.tensor_type.name, t.shape.tolist(), t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_the_gguf_package_reads_the_original_names_and_values(family, checkpoint, tmp_path):
    kind, folder = checkpoint(family)
    reader = gguf.GGUFReader(export_gguf(folder, tmp_path / "model.gguf", quant_type="Q8_0"))
    assert reader.fields["general.architecture"].contents() == ARCHITECTURES[family]
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q8_0
    expected = original_rows(
        family, {n: t.float().numpy() for n, t in kind.from_pretrained(folder).state_dict().items()}
    )
    assert {tensor.name for tensor in reader.tensors} == expected.keys()
    for tensor in reader.tensors:
        values, wanted = gguf.quants.dequantize(tensor.data, tensor.tensor_type), expected[tensor.name]
        assert values.shape == wanted.shape
        assert wanted.ndim == 2 or tensor.tensor_type.name == "F32"
        tolerance = 0.007 if tensor.tensor_type.name == "Q8_0" else 0
        assert np.linalg.norm(values - wanted) <= tolerance * np.linalg.norm(wanted), tensor.name

    online, reloaded = (
        kind.from_pretrained(folder, quantization_config=config)
        for config in (GGUFConfig(quant_type="Q8_0"), GGUFConfig(tmp_path / "model.gguf"))
    )
    assert formats(reloaded) == formats(online)
    assert torch.equal(run(reloaded, family), run(online, family))


@pytest.mark.parametrize("family", ["flux2", "qwen_image", "z_image", "wan"])
def test_from_single_file_of_diffusers_reads_it(family, checkpoint, tmp_path):
    kind, folder = checkpoint(family)
    path = export_gguf(folder, tmp_path / "model.gguf", quant_type="Q4_0")
    config = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    theirs = kind.from_single_file(str(path), config=str(folder), quantization_config=config, torch_dtype=torch.float32)
    ours = kind.from_pretrained(folder, quantization_config=GGUFConfig(path))
    assert relative_error(run(theirs, family), run(ours, family)) < 2e-3  # Theirs decodes in float16.


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_a_loaded_file_is_exported_with_the_names_shapes_and_bytes_that_it_had(family, tmp_path):
    model = build(family)
    entries, _ = gguf_entries(family, model, careful("Q5_0" if family == "z_image" else "Q4_K"))
    config = GGUFConfig(write_gguf(tmp_path / "original.gguf", entries), compute="fp8")
    loaded = type(model).from_pretrained(config_only(model, tmp_path), quantization_config=config)
    assert contents(export_gguf(loaded, tmp_path / "again.gguf")) == contents(tmp_path / "original.gguf")


def test_every_kind_of_source_gives_the_same_file(hub, tmp_path):  # noqa: F811
    kind, folder = diffusers.Flux2Transformer2DModel, SHALLOW / "transformer"
    hub.add("maker/base", SHALLOW)
    dense = kind.from_pretrained(folder, dtype=torch.bfloat16)
    dense.save_pretrained(tmp_path / "sharded", max_shard_size="2MB")
    packed = kind.from_pretrained(folder, dtype=torch.bfloat16, quantization_config=GGUFConfig(quant_type="Q4_K_M"))
    packed.save_pretrained(tmp_path / "packed")
    pipeline = diffusers.Flux2Pipeline.from_pretrained(SHALLOW, transformer=packed)

    expected = contents(export_gguf(packed, tmp_path / "expected.gguf"))
    assert expected["double_blocks.0.img_attn.qkv.weight"][0] == "Q5_K"
    assert expected["double_blocks.0.img_mlp.0.weight"][0] == "Q4_K"
    sources = [(dense, "Q4_K_M"), (tmp_path / "sharded", "Q4_K_M"), ("maker/base", "q4_k_m")]
    for source, quant_type in (*sources, (pipeline, None), (tmp_path / "packed", None)):
        path = export_gguf(source, tmp_path / "actual.gguf", quant_type=quant_type, overwrite=True)
        assert contents(path) == expected, source
    assert not any(name.startswith(("vae", "text_encoder")) for name in hub.downloads())


def test_zero_cond_t_is_written_as_its_marker(tmp_path):
    path = export_gguf(build("qwen_image", num_layers=1, zero_cond_t=True), tmp_path / "m.gguf", quant_type="Q8_0")
    assert "__index_timestep_zero__" in contents(path)
    assert next(t for t in gguf.GGUFReader(path).tensors if t.name == "__index_timestep_zero__").n_elements == 0


def test_a_fused_tensor_whose_parts_differ_in_type_is_written_unquantized_with_a_warning(checkpoint, tmp_path):
    kind, folder = checkpoint("flux2")
    config = GGUFConfig(quant_type="Q8_0", modules_to_not_convert="transformer_blocks.0.attn.to_k")
    model = kind.from_pretrained(folder, quantization_config=config)
    with pytest.warns(UserWarning, match=r"double_blocks\.0\.img_attn\.qkv\.weight differ in type"):
        path = export_gguf(model, tmp_path / "m.gguf")
    reloaded = kind.from_pretrained(folder, quantization_config=GGUFConfig(path))
    assert relative_error(run(reloaded, "flux2"), run(model, "flux2")) < 1e-5


def test_a_model_of_no_known_family_keeps_its_names_and_shows_progress(tmp_path, capsys):
    model = diffusers.SD3Transformer2DModel(
        num_layers=2, num_attention_heads=1, joint_attention_dim=32, caption_projection_dim=64, pos_embed_max_size=8
    )
    path = export_gguf(model, tmp_path / "m.gguf", quant_type="Q8_0")
    assert "Writing m.gguf: 100%" in capsys.readouterr().err
    assert contents(path).keys() == model.state_dict().keys()
    assert formats(type(model).from_pretrained(config_only(model, tmp_path), quantization_config=GGUFConfig(path)))


def test_a_compiled_model_exports_and_a_misleading_name_is_refused(checkpoint, tmp_path):
    kind, folder = checkpoint("flux2")
    model = kind.from_pretrained(folder, quantization_config=GGUFConfig(quant_type="Q8_0"))
    compiled = export_gguf(torch.compile(model, backend="eager"), tmp_path / "a.gguf")
    assert compiled.read_bytes() == export_gguf(model, tmp_path / "b.gguf").read_bytes()
    with pytest.raises(ValueError, match=r"End the name in \.gguf"):
        export_gguf(model, tmp_path / "c.safetensors")


def test_an_adapter_is_not_dropped_silently(tmp_path):
    peft, model = pytest.importorskip("peft"), build("wan", num_layers=1)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"]))
    with pytest.raises(ValueError, match="has adapters"):
        export_gguf(model, tmp_path / "m.gguf", quant_type="Q8_0")


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    build_pipeline("wan").save_pretrained(folder := tmp_path_factory.mktemp("wan"))
    return folder


@pytest.mark.parametrize("is_loaded", [False, True])
def test_both_experts_are_written_or_neither(is_loaded, wan, tmp_path):
    pipeline = diffusers.WanPipeline.from_pretrained(wan)
    source, second = pipeline if is_loaded else wan, tmp_path / "wan-transformer_2.gguf"
    first = export_gguf(source, tmp_path / "wan.gguf", quant_type="Q8_0")
    for name, path in (("transformer", first), ("transformer_2", second)):
        assert contents(path) == contents(export_gguf(wan / name, tmp_path / f"{name}.gguf", quant_type="Q8_0"))
    first.unlink()
    with pytest.raises(FileExistsError, match="transformer_2"):
        export_gguf(source, first, quant_type="Q8_0")
    pipeline.transformer_2.proj_out.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        export_gguf(pipeline, first, quant_type="Q8_0", overwrite=True)
    assert not first.exists()


def test_each_expert_gets_its_own_setting_and_fp8_inputs_stay_unrounded(wan, tmp_path):
    spec = {"transformer": "fp8", "transformer_2": {"method": "int8", "ignored_layers": "transformer_2.*.ffn"}}
    fp8, int8 = (
        {key: json.loads(bytes(t.tolist())) for key, t in load_file(path).items() if key.endswith("comfy_quant")}
        for path in export_safetensors(wan, tmp_path / "wan.safetensors", spec, overwrite=False)
    )
    assert all(marker == {"format": "float8_e4m3fn", "full_precision_matrix_mult": True} for marker in fp8.values())
    assert {marker["format"] for marker in int8.values()} == {"int8_tensorwise"}
    assert any("ffn" in key for key in fp8) and not any("ffn" in key for key in int8)
    with pytest.raises(ValueError, match="do not cover transformer_2"):
        export_safetensors(wan, tmp_path / "other.safetensors", {"transformer": "fp8"}, overwrite=False)


def test_a_folder_without_a_transformer_or_its_weights(tmp_path):
    with pytest.raises(ValueError, match="neither is nor has one"):
        export_gguf(SHALLOW / "text_encoder", tmp_path / "m.gguf", quant_type="Q8_0")
    with pytest.raises(FileNotFoundError, match="no diffusion_pytorch_model"):
        export_gguf(config_only(build("wan"), tmp_path), tmp_path / "m.gguf", quant_type="Q8_0")


def test_an_existing_file_is_kept(tmp_path):
    (path := tmp_path / "m.gguf").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite"):
        export_gguf(SHALLOW, path, quant_type="Q8_0")
    assert path.read_text() == "mine"


@pytest.mark.parametrize(
    ("tensor", "in_file"), [("blocks.0.ffn.net.2.weight", "blocks.0.ffn.2"), ("proj_out.bias", "head.head.bias")]
)
def test_a_weight_that_is_not_finite_is_named_and_leaves_the_old_file(tensor, in_file, tmp_path):
    model = build("wan", num_layers=1)
    model.get_parameter(tensor).data[0] = float("nan")
    (path := tmp_path / "m.gguf").write_text("mine")
    with pytest.raises(ValueError, match=in_file):
        export_gguf(model, path, quant_type="Q8_0", overwrite=True)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "config", "quant_type", "message"),
    [
        ("wan", None, None, "Give a quant_type"),
        ("wan", None, "Q4_KM", "Did you mean"),
        ("wan", GGUFConfig(quant_type="Q8_0"), "Q4_0", "not quantized twice"),
        ("wan", FP8Config(), None, "FP8, which GGUF cannot hold"),
        ("t5", None, "Q8_0", "diffusers transformer"),
    ],
)
def test_what_cannot_be_exported_says_why(name, config, quant_type, message, checkpoint, tmp_path):
    kind, folder = checkpoint(name)
    with pytest.raises(ValueError, match=message):
        export_gguf(
            kind.from_pretrained(folder, quantization_config=config), tmp_path / "m.gguf", quant_type=quant_type
        )
    assert not list(tmp_path.iterdir())
