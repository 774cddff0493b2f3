"""Single files in ComfyUI's formats and in BF16, by every way in."""

import itertools
import json

import diffusers
import pytest
import safetensors.torch
import torch

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config, pipeline_config, report
from diffusers_omni_quant.cli import main
from diffusers_omni_quant.formats import FORMATS
from diffusers_omni_quant.layers import packed_layers
from diffusers_omni_quant.weights.checkpoints.converters import convert
from diffusers_omni_quant.weights.checkpoints.published import published_tensors
from diffusers_omni_quant.weights.checkpoints.stored import in_memory
from tests.support.comfy import PUBLISHED, comfy_layer
from tests.support.exact import relative_error, rotate_exactly
from tests.support.models import build, run
from tests.support.published import config_only, formats, json_tensor, original_rows, write_safetensors
from tests.support.shallow import SHALLOW

QKV = "double_blocks.0.img_attn.qkv"


def original(model):
    arrays = original_rows("flux2", {name: tensor.numpy() for name, tensor in model.state_dict().items()})
    return {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}


@pytest.fixture(scope="module")
def dense():
    return build("flux2", num_layers=2, num_single_layers=1)


@pytest.fixture
def load(dense, tmp_path):
    def load(tensors, metadata=None, kind=INT8Config, **options):
        config = kind(weights=write_safetensors(tmp_path / "model.safetensors", tensors, metadata), **options)
        return type(dense).from_pretrained(config_only(dense, tmp_path / "base"), quantization_config=config)

    return load


def packed(tensors, kinds):
    """The blocks' layers take `kinds` in turn."""
    stored, values, kinds = dict(tensors), dict(tensors), itertools.cycle(kinds)
    for name, weight in tensors.items():
        if "blocks" in name and weight.ndim == 2 and weight.shape[1] % 256 == 0:
            parts, values[name] = comfy_layer(next(kinds), weight)
            stored |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
    return stored, values


def assert_values(model, values):
    model.dequantize()
    for name, actual in original(model).items():
        assert relative_error(actual, values[name]) < 1e-6, name


@pytest.mark.parametrize("where", ["tensors", "header"])
def test_formats_mix_in_a_file_run_fused_and_save(dense, load, fast_paths, device, tmp_path, where):
    stored, values = packed(original(dense), PUBLISHED)
    markers = [name for name in stored if name.endswith(".comfy_quant") and where == "header"]
    layers = {name.removesuffix(".comfy_quant"): json.loads(bytes(stored.pop(name))) for name in markers}
    model = load(stored, {"_quantization_metadata": json.dumps({"layers": layers})}).to(device)
    assert set(formats(model).values()) == set(PUBLISHED)
    output = run(model, "flux2", device)
    assert all(block.fused for block in report(model).components["model"].blocks)
    if where == "header":
        torch.compiler.reset()
        assert (
            relative_error(run(torch.compile(model, backend="eager", fullgraph=True), "flux2", device), output) < 1e-3
        )
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(run(type(model).from_pretrained(tmp_path / "saved").to(device), "flux2", device), output)
    assert_values(model.cpu(), values)
    assert relative_error(output, run(model.to(device), "flux2", device)) < 0.02


def test_a_header_entry_adds_to_a_marker_and_may_not_contradict_it(dense, load):
    stored, values = packed(original(dense), ["INT8", "FP8"])

    def header(**entry):
        markers = {n.removesuffix(".comfy_quant"): json.loads(bytes(t)) for n, t in stored.items() if "comfy" in n}
        layers = {name: marker["format"].replace("float8_e4m3fn", "fp8") for name, marker in markers.items()}
        rotated = next(name for name, marker in markers.items() if "convrot" in marker)
        return {"_quantization_metadata": json.dumps({"layers": layers | {rotated: entry}})}

    assert_values(load(stored, header(format="int8_tensorwise")), values)
    for entry in ({"convrot": False}, {"params": {"convrot_groupsize": 64}}, {"format": "convrot_w4a4"}):
        with pytest.raises(ValueError, match="contradicts itself"):
            load(stored, header(**entry))


@pytest.mark.parametrize("format", ["INT8", "INT8_R1", "INT8_R64", "W4A4", "W4A8", "W6A8_R64"])
def test_the_int8_product_gets_the_file_s_own_integers(dense, load, format):
    stored, values = packed(original(dense), [format])
    layer = load(stored).transformer_blocks[0].attn.to_q
    codes, scales = FORMATS[format].operand(layer.payload(), layer.code)
    rebuilt = rotate_exactly(codes.view(torch.int8), layer.code.rotation) * scales[:, None]
    assert relative_error(rebuilt, values[f"{QKV}.weight"][:256]) < 1e-6


def test_a_rotation_of_1024_columns(fast_paths, device, tmp_path):
    dense = build("wan", num_layers=1, ffn_dim=2048)
    layer, stored = "blocks.0.ffn.net.2", dict(dense.state_dict())
    rotated = rotate_exactly(stored[f"{layer}.weight"], 1024)
    scales = rotated.abs().amax(1, keepdim=True).float() / 127
    codes = (rotated / scales).round().to(torch.int8)
    marker = json_tensor({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 1024})
    stored |= {f"{layer}.weight": codes, f"{layer}.weight_scale": scales, f"{layer}.comfy_quant": marker}
    values = (rotate_exactly(codes, 1024) * scales).to(device)
    for scheme, bound in (("dynamic", 0.02), ("none", 1e-3)):
        config = INT8Config(weights=write_safetensors(tmp_path / "m.safetensors", stored), activation_scheme=scheme)
        model = type(dense).from_pretrained(config_only(dense, tmp_path / "base"), quantization_config=config)
        assert formats(model.to(device)) == {layer: "INT8_R1024"}
        assert relative_error(run(model, "wan", device), run(dense.to(device), "wan", device)) < 0.02
        for x in (torch.randn(1, 2048, device=device), torch.randn(40, 2048, device=device)):
            found = model.get_submodule(layer)
            assert relative_error(found(x) - found.bias, x.double() @ values.T) < bound


def modelopt_layer(rows, columns):
    codes, scales = torch.randint(0, 16, (rows, columns)), (torch.rand(rows, columns // 16) * 9).to(torch.float8_e4m3fn)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    weight = torch.cat([levels, -levels])[codes] * scales.float().repeat_interleave(16, 1) * 0.25
    data = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
    return {"weight": data, "weight_scale": scales, "weight_scale_2": torch.tensor(0.25)}, weight


def test_modelopt_s_nvfp4_is_read_on_evidence_and_never_guessed():
    tensors, values = {}, {}
    for layer, rows in (("whole", 128), ("ragged", 48)):
        if layer == "ragged":
            with pytest.raises(ValueError, match="nothing to tell ComfyUI's layout from ModelOpt's"):
                published_tensors(tensors, {}, "file")
        parts, values[f"{layer}.weight"] = modelopt_layer(rows, 256)
        tensors |= {f"{layer}.{key}": in_memory(part) for key, part in parts.items()}
    read = {name: stored.unpacked().read() for name, stored in published_tensors(tensors, {}, "file").items()}
    torch.testing.assert_close(read, values, rtol=0, atol=0)


def test_modelopt_s_label_for_fp8_is_known():
    parts, values = comfy_layer("FP8", torch.randn(8, 16))
    tensors = {f"a.{key}": in_memory(part) for key, part in parts.items() if key != "comfy_quant"}
    header = {"_quantization_metadata": json.dumps({"layers": {"a": {"format": "fp8"}}})}
    torch.testing.assert_close(published_tensors(tensors, header, "file")["a.weight"].unpacked().read(), values)


def test_a_converter_gets_its_prefix_and_the_values_of_small_tensors():
    def converter(tensors):
        old = {
            name.removeprefix("model.diffusion_model."): t for name, t in tensors.items() if name.startswith("model")
        }
        return {"a.weight": old["w.weight"][2:], "table": old["flat"].view(2, 3), "blur": old["blur"]}

    tensors = {"w.weight": torch.randn(4, 4), "flat": torch.randn(6), "blur": torch.ones(2, 2)}
    result = convert({name: in_memory(tensor) for name, tensor in tensors.items()}, converter, ["a.weight", "table"])
    expected = {"a.weight": tensors["w.weight"][2:], "table": tensors["flat"].view(2, 3)}
    torch.testing.assert_close({name: stored.read() for name, stored in result.items()}, expected)


@pytest.mark.parametrize(
    ("format", "change", "cause"),
    [
        ("INT8", {"comfy_quant": json_tensor({"format": "svdquant_w4a4"})}, "as svdquant_w4a4"),
        ("INT8", {"comfy_quant": None}, "unlabelled I8"),
        ("INT8", {"comfy_quant": json_tensor({"convrot": True, "convrot_groupsize": 32})}, "rotation of 32"),
        ("INT8", {"weight_scale": None}, "no scale"),
        ("INT8", {"pre_quant_scale": torch.ones(256)}, "pre_quant_scale, which only nvfp4"),
        ("NVFP4_SCALED", {"pre_quant_scale": torch.ones(8)}, "pre_quant_scale is F32 of shape"),
        ("NVFP4_SCALED", {"pre_quant_scale": torch.full((256,), torch.inf)}, "not finite"),
        ("NVFP4_SCALED", {"weight_scale_2": None}, "no weight_scale_2"),
        ("MXFP8", {"weight_scale": torch.full((768, 8), 255, dtype=torch.uint8)}, "not finite"),
        ("W4A8", {"weight_s_rel": torch.full((768, 16), 127, dtype=torch.uint8)}, "not finite"),
        ("W4A8", {"weight_codebook": torch.full((16,), torch.nan)}, "not finite"),
        ("W3A8", {"weight_codebook": torch.ones(16)}, "weight_codebook is F32 of shape"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused_by_name(dense, load, format, change, cause):
    stored = original(dense)
    parts = comfy_layer(format, stored[f"{QKV}.weight"])[0] | change
    with pytest.raises(ValueError, match=cause):
        load(stored | {f"{QKV}.{key}": part for key, part in parts.items() if part is not None})


@pytest.mark.parametrize(
    ("kind", "options"), [(INT8Config, {}), (FP8Config, {}), (GGUFConfig, {"quant_type": "Q4_K_M"})]
)
def test_a_dense_file_in_original_names_is_quantized_as_its_checkpoint_is(dense, load, tmp_path, kind, options):
    dense.save_pretrained(tmp_path / "own")
    expected = type(dense).from_pretrained(tmp_path / "own", quantization_config=kind(**options)).state_dict()
    torch.testing.assert_close(load(original(dense), None, kind, **options).state_dict(), expected, rtol=0, atol=0)
    single = type(dense).from_single_file(
        tmp_path / "model.safetensors", config=str(tmp_path / "base"), quantization_config=kind(**options)
    )
    torch.testing.assert_close(single.state_dict(), expected, rtol=0, atol=0)


def test_a_dense_file_needs_a_gguf_type(dense, load):
    with pytest.raises(ValueError, match="quant_type"):
        load(original(dense), None, GGUFConfig)


def test_from_single_file_finds_the_base_as_diffusers_does(dense, tmp_path, monkeypatch):
    file = write_safetensors(tmp_path / "model.safetensors", original(dense))
    monkeypatch.setattr(type(dense), "from_pretrained", lambda base, **options: (base, options["subfolder"]))
    found = type(dense).from_single_file(file, quantization_config=INT8Config())
    assert found == ("black-forest-labs/FLUX.2-dev", "transformer")


def test_a_pipeline_s_from_single_file_says_what_to_type():
    with pytest.raises(ValueError, match=r"FluxPipeline\.from_pretrained\(base, .*'a\.safetensors'"):
        diffusers.FluxPipeline.from_single_file("a.safetensors", quantization_config=pipeline_config("int8"))


def test_an_all_in_one_file_serves_each_component_by_its_own_tensors(tmp_path):
    source = diffusers.Flux2Pipeline.from_pretrained(SHALLOW, dtype=torch.float32)
    stored, _ = packed(original(source.transformer), ["FP8"])
    tensors = {f"model.diffusion_model.{name}": tensor for name, tensor in stored.items()}
    encoder = {name: tensor.clone() for name, tensor in source.text_encoder.state_dict().items()}
    layer = "model.language_model.layers.0.mlp.up_proj"
    encoder[f"{layer}.weight"] = encoder[f"{layer}.weight"].to(torch.float8_e5m2)
    tensors |= {f"text_encoders.mistral3_24b.transformer.{name}": tensor for name, tensor in encoder.items()}
    tensors["text_encoders.other.transformer.a.weight"] = torch.zeros(4, 4, dtype=torch.int8)
    tensors["text_encoders.other.transformer.a.comfy_quant"] = json_tensor({"format": "unknown"})
    file = str(write_safetensors(tmp_path / "all.safetensors", tensors))
    settings = pipeline_config({"transformer": file, "text_encoder": file})
    pipeline = diffusers.Flux2Pipeline.from_pretrained(SHALLOW, quantization_config=settings)
    assert formats(pipeline.text_encoder) == {layer: "FP8_E5M2"}
    assert report(pipeline).components["transformer"].method == "omni_fp8"
    pipeline.save_pretrained(tmp_path / "saved")
    assert formats(diffusers.Flux2Pipeline.from_pretrained(tmp_path / "saved").transformer) == formats(
        pipeline.transformer
    )


@pytest.mark.parametrize(("setting", "error"), [("int8", 0.012), ("fp8", 0.035)])
def test_an_exported_file_is_what_comfyui_s_library_reads(tmp_path, setting, error):
    kitchen, out = pytest.importorskip("comfy_kitchen.tensor"), tmp_path / "out.safetensors"
    assert main(["quantize", str(SHALLOW), "--quantization", setting, "--out", str(out)]) == 0
    tensors = safetensors.torch.load_file(out)
    source = diffusers.Flux2Transformer2DModel.from_pretrained(SHALLOW / "transformer", dtype=torch.float32)
    layout, values = kitchen.TensorWiseINT8Layout if setting == "int8" else kitchen.TensorCoreFP8Layout, {}
    for name, expected in original(source).items():
        values[name] = tensors[name].float()
        if (marker := tensors.get(name.removesuffix("weight") + "comfy_quant")) is not None:
            settings = {key: value for key, value in json.loads(bytes(marker)).items() if "convrot" in key}
            parameters = layout.Params(tensors[f"{name}_scale"], torch.float32, tuple(expected.shape), **settings)
            values[name] = layout.dequantize(tensors[name], parameters)
        assert relative_error(values[name], expected) < (1e-9 if marker is None else error), name
    pipeline = diffusers.Flux2Pipeline.from_pretrained(SHALLOW, quantization_config=pipeline_config(str(out)))
    assert packed_layers(pipeline.transformer)
    assert_values(pipeline.transformer, values)
