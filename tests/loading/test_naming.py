"""The rules that hold for any model: prefixes, joined tensors, a norm's two names, and what errors may claim."""

import json
import random

import diffusers
import pytest
import torch

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config
from diffusers_omni_quant.reporting.preview import describe_file
from diffusers_omni_quant.weights.checkpoints.inferring import inferred
from diffusers_omni_quant.weights.checkpoints.stored import in_memory
from tests.loading.test_comfy_files import modelopt_layer
from tests.support import recorded as r
from tests.support.published import config_only, formats, write_safetensors
from tests.support.recorded import Layout, assert_same, packed, small


@pytest.fixture
def load(tmp_path):
    def load(dense, stored, header=None):
        config = INT8Config(weights=write_safetensors(tmp_path / "model.safetensors", stored, header))
        return type(dense).from_pretrained(config_only(dense, tmp_path / "base"), quantization_config=config)

    return load


@pytest.fixture(scope="module")
def llama():
    """A model with no family, and with fewer keys than queries."""
    return small("LlamaModel", **r.DECODER)


@pytest.mark.parametrize(
    ("in_tensors", "in_header"),
    [("net.", ""), ("", "model.diffusion_model."), ("a.b.c.", "b.c."), ("ema.module.", "transformer.")],
)
def test_any_prefix_is_found_for_tensors_and_for_the_header(load, in_tensors, in_header):
    dense = small("Ideogram4Transformer2DModel", **r.IDEOGRAM4_SIZES)
    stored, header, values = packed(r.IDEOGRAM4(dense), "INT8_R64", "layers", "header")
    layers = {in_header + name: entry for name, entry in json.loads(*header.values())["layers"].items()}
    stored = {in_tensors + name: tensor for name, tensor in stored.items()} | {"vae.conv.weight": torch.ones(2, 2)}
    model = load(dense, stored, {"_quantization_metadata": json.dumps({"layers": layers})})
    assert_same(r.IDEOGRAM4(model.dequantize()), values)


def test_of_two_encoders_of_one_kind_the_one_that_fits_is_taken(load, llama):
    own = Layout({"^": "text_encoders.b.transformer.model."})
    stored, _, values = packed(own(llama), "INT8_R64", "layers")
    wider = Layout({"^": "text_encoders.a_longer_name.model."})(small("LlamaModel", **r.DECODER | {"hidden_size": 128}))
    assert_same(own(load(llama, wider | stored).dequantize()), values)


def test_a_model_with_no_family_takes_joined_attention_and_either_name_of_a_norm(load, llama):
    layout = Layout({"([qkv])_proj": r"qkv_proj@\1", r"norm\.weight": "norm.scale"})
    stored, _, values = packed(layout(llama), "INT8_R64", "layers")
    model = load(llama, stored)
    assert "layers.0.self_attn.k_proj" in formats(model)
    assert_same(layout(model.dequantize()), values)


def test_a_converter_gets_the_name_of_a_norm_that_it_knows(load):
    dense = small("CosmosTransformer3DModel", **r.ANIMA_SIZES)
    layout = r.ANIMA.but({r"_norm\.weight": "_norm.scale"})
    stored, _, values = packed(layout(dense), "FP8", "blocks")
    assert_same(layout(load(dense, stored).dequantize()), values)


@pytest.mark.parametrize("seed", range(20))
def test_a_joined_tensor_is_split_only_if_the_shapes_leave_one_reading(seed):
    draw = random.Random(seed)
    spellings = draw.sample(["to_{}", "{}_proj", "w{}", "attn.{}", "add_{}_proj"], 2)
    sizes = [(draw.choice([4, 8]), *[draw.choice([2, 4])] * 2) for _ in spellings]
    triples = [
        {f"a.{form.format(p)}.weight": (n, 3) for p, n in zip("qkv", rows, strict=True)}
        for form, rows in zip(spellings, sizes, strict=True)
    ]
    whole = torch.randn(sum(sizes[0]), 3)
    found = inferred({"a.qkv.weight": in_memory(whole)}, triples[0] | triples[1])
    ambiguous = sum(sizes[0]) == sum(sizes[1])
    wanted = {"a.qkv.weight": whole} if ambiguous else dict(zip(triples[0], whole.split(sizes[0]), strict=True))
    assert_same({name: stored.read() for name, stored in found.items()}, wanted)


def test_another_model_is_blamed_only_on_evidence(load):
    dense, deeper = (small("CosmosTransformer3DModel", **r.ANIMA_SIZES | {"num_layers": n}) for n in (1, 2))
    stored = r.ANIMA(dense) | {"net.llm_adapter.embed.weight": torch.ones(2, 2)}
    with pytest.raises(ValueError, match=r"not understood .*: anima_v2_connector\.a\.weight\.") as caught:
        load(dense, stored | {"net.anima_v2_connector.a.weight": torch.ones(2, 2)})
    assert "made for this model" not in str(caught.value)
    with pytest.raises(ValueError, match=r"another number of blocks.*made for this model"):
        load(dense, stored | r.ANIMA(deeper))
    with pytest.raises(ValueError, match="holds an Ideogram 4 model"):
        load(dense, r.IDEOGRAM4(small("Ideogram4Transformer2DModel", **r.IDEOGRAM4_SIZES)))


def test_integers_with_no_scale_are_never_taken_for_weights(load, llama):
    with pytest.raises(ValueError, match=r"no scale for layers\.0\.mlp\.up_proj"):
        load(llama, Layout()(llama) | {"layers.0.mlp.up_proj.weight": torch.ones(128, 64, dtype=torch.int8)})


def test_an_anima_with_more_blocks_than_its_base_keeps_them(load):
    sizes = r.ANIMA_SIZES | {"num_attention_heads": 1, "attention_head_dim": 16}
    base, deeper = (small("CosmosTransformer3DModel", **sizes | {"num_layers": n}) for n in (1, 29))
    stored, _, values = packed(r.ANIMA(deeper), "FP8", "mlp.layer2")
    model = load(base, stored | {"net.llm_adapter.embed.weight": torch.ones(2, 2)})
    assert_same(r.ANIMA(model.dequantize()), values)


def test_anima_s_conditioner_is_found_in_the_transformer_s_file(load):
    dense = small("AnimaTextConditioner", **r.CONDITIONER_SIZES)
    stored, _, values = packed(r.CONDITIONER(dense), "FP8", "blocks")
    model = load(dense, r.ANIMA(small("CosmosTransformer3DModel", **r.ANIMA_SIZES)) | stored)
    assert_same(r.CONDITIONER(model.dequantize()), values)


def test_bfl_s_nvfp4_is_known_by_its_header_and_otherwise_asks_for_its_config(load):
    dense = small("Flux3Transformer2DModel", **r.FLUX3_SIZES)
    values = r.FLUX3(dense)
    parts, values["single_blocks.0.mlp_in.weight"] = modelopt_layer(384, 64)
    stored = values | {f"single_blocks.0.mlp_in.{key}": part for key, part in parts.items()}
    assert_same(r.FLUX3(load(dense, stored, {"quantization": "nvfp4"}).dequantize()), values)
    with pytest.raises(ValueError, match=r"hf_quant_config\.json"):
        load(dense, stored)


@pytest.mark.parametrize(
    ("name", "sizes", "layout", "weights"),
    [
        ("Ideogram4Transformer2DModel", r.IDEOGRAM4_SIZES, r.IDEOGRAM4, "diffusion_pytorch_model.safetensors"),
        ("Qwen3VLModel", r.QWEN3_VL, Layout(), "model.safetensors"),
    ],
)
def test_a_folder_that_was_published_in_fp8_keeps_its_values(name, sizes, layout, weights, tmp_path):
    dense = small(name, **sizes)
    stored, _, values = packed(layout(dense), "FP8", "layers", marks="")
    write_safetensors(config_only(dense, tmp_path) / weights, stored)
    model = type(dense).from_pretrained(tmp_path, quantization_config=FP8Config())
    model.save_pretrained(tmp_path / "saved")
    assert_same(layout(type(dense).from_pretrained(tmp_path / "saved").dequantize()), values)
    for config, format in ((INT8Config(), "INT8"), (GGUFConfig(quant_type="Q8_0"), "Q8_0")):
        model = type(dense).from_pretrained(tmp_path, quantization_config=config)
        assert set(formats(model).values()) == {format}
        torch.testing.assert_close(layout(model.dequantize()), values, rtol=0, atol=4e-3)


FLUX1 = {"double_blocks.0.img_mod.lin.weight": (), "vector_in.in_layer.weight": ()}
DEV = FLUX1 | {"guidance_in.in_layer.weight": (1, 1)}
WAN = {"head.modulation": (), "patch_embedding.bias": (5120,)}
QWEN = {"transformer_blocks.0.img_mod.1.weight": (), "txt_norm.weight": ()}


@pytest.mark.parametrize(
    ("shapes", "endings"),
    [
        (FLUX1 | {"img_in.weight": (3072, 64)}, ["schnell"]),
        (DEV | {"img_in.weight": (3072, 384)}, ["Fill-dev"]),
        (DEV | {"img_in.weight": (3072, 64)}, ["1-dev", "Krea-dev", "Kontext-dev"]),
        ({"single_stream_modulation.lin.weight": (), "img_in.weight": (3072, 128)}, ["klein-4B", "klein-base-4B"]),
        ({"early_stream_modulations.image.lin.weight": (), "ref_time_in.in_layer.weight": (1, 1)}, ["image-klein"]),
        (WAN | {"patch_embedding.weight": (5120, 36, 1, 2, 2)}, ["2.2-I2V-A14B-Diffusers"]),
        (WAN | {"patch_embedding.weight": (5120, 16, 1, 2, 2)}, ["2.1-T2V-14B-Diffusers", "2.2-T2V-A14B-Diffusers"]),
        (QWEN | {"__index_timestep_zero__": (0,)}, ["Edit-2511"]),
        ({"blocks.0.attn.qkv.weight": (3, 1), "double_layers.0.attn.w2q.weight": (1, 1)}, []),
    ],
)
def test_a_header_names_its_base_or_the_candidates(shapes, endings, tmp_path):
    tensors = {f"model.diffusion_model.{name}": torch.zeros(shape) for name, shape in shapes.items()}
    bases = describe_file(write_safetensors(tmp_path / "model.safetensors", tensors))["bases"]
    assert len(bases) == len(endings)
    assert all(map(str.endswith, bases, endings))


def test_a_model_with_no_family_is_named_by_diffusers(tmp_path):
    key = diffusers.loaders.single_file_utils.CHECKPOINT_KEY_NAMES["mochi-1-preview"][0]
    found = describe_file(write_safetensors(tmp_path / "model.safetensors", {key: torch.zeros(3, 1)}))
    assert (found["family"], found["bases"]) == ("mochi-1-preview", ["genmo/mochi-1-preview"])
