"""Quantization at load, in a single model's `from_pretrained`."""

import re
import shutil

import diffusers
import pytest
import safetensors.torch
import torch
import transformers

from diffusers_omni_quant import FP8Config, GGUFConfig, ggml, report
from diffusers_omni_quant.planning.patterns import user_pattern_matches
from tests.support.gguf_files import dequantize
from tests.support.models import ENCODERS, TRANSFORMERS, build, relative_error, run
from tests.support.published import formats, write_safetensors

DECODER_LAYERS = r"model\.(language_model\.)?layers\.\d+\.(self_attn|mlp)\."
T5_LAYERS = r"encoder\.block\..*\.([qkvo]|wi_[01])$"
QUANTIZED_BY_DEFAULT = {
    "flux2": r"(single_)?transformer_blocks\.",
    "flux1": r"(single_)?transformer_blocks\.\d+\.(attn|ff|proj_)",
    "qwen_image": r"transformer_blocks\.\d+\.(attn|img_mlp|txt_mlp)\.",
    "z_image": r"(layers|\w+_refiner)\.\d+\.(attention|feed_forward)\.",
    "wan": r"blocks\.",
    "mistral3": DECODER_LAYERS,
    "qwen3": DECODER_LAYERS,
    "qwen2_5_vl": DECODER_LAYERS,
    "t5": T5_LAYERS,
    "umt5": T5_LAYERS,
}


@pytest.fixture
def load(checkpoint):
    def load(name, config=None, **changes):
        kind, folder = checkpoint(name, **changes)
        return kind.from_pretrained(folder, quantization_config=config, dtype=torch.float32)

    return load


def linears(model):
    return [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]


def notes(model):
    return {layer.name: layer.note for layer in report(model).components["model"].layers}


@pytest.mark.parametrize("name", [*TRANSFORMERS, *ENCODERS])
def test_fp8_rounds_the_default_layers_to_the_nearest_value_and_leaves_the_rest(name, load):
    dense, model = load(name), load(name, FP8Config())
    wanted = {layer for layer in linears(dense) if re.match(QUANTIZED_BY_DEFAULT[name], layer)}
    assert formats(model) == dict.fromkeys(wanted, "FP8")
    assert all(notes(model)[layer] for layer in linears(dense) if layer not in wanted)
    state = model.state_dict()
    for key, tensor in dense.state_dict().items():
        if (layer := key.removesuffix(".weight")) not in wanted:
            assert torch.equal(state[key], tensor), key
            continue
        scale = state[f"{layer}.scale"].view(torch.float32).double()[:, None]
        assert torch.allclose(scale, tensor.double().abs().amax(1, keepdim=True) / 448, rtol=1e-6, atol=0)
        exact = tensor.double() / scale
        spacing = 2 ** (exact.abs().clamp(min=2**-6).log2().floor() - 3)  # Three mantissa bits.
        error = state[f"{layer}.qweight"].view(torch.float8_e4m3fn).double() - exact
        assert (error.abs() <= spacing * 0.50001).all(), key
    assert relative_error(run(model, name), run(dense, name)) < 0.1


def test_an_unknown_model_keeps_its_modulation_and_all_outside_its_blocks(tmp_path):
    diffusers.SD3Transformer2DModel(
        num_layers=2, num_attention_heads=1, joint_attention_dim=32, caption_projection_dim=64, pos_embed_max_size=8
    ).save_pretrained(tmp_path)
    model = diffusers.SD3Transformer2DModel.from_pretrained(tmp_path, quantization_config=FP8Config())
    assert set(formats(model)) == {n for n in linears(model) if re.match(r"transformer_blocks\.\d\.(attn|ff)", n)}


@pytest.mark.parametrize("name", ["mistral3", "qwen3", "qwen2_5_vl"])
def test_generate_gives_the_tokens_of_the_dequantized_model(name, load):
    model, prompt = load(name, FP8Config()), {"input_ids": torch.tensor([[1, 40, 41]]), "max_new_tokens": 6}
    tokens = model.generate(**prompt)
    model.dequantize()
    assert tokens.shape == (1, 9) and torch.equal(tokens, model.generate(**prompt))


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("layers.28", True),
        ("layers.2", False),
        ("layers.2*", True),
        ("layers.2[0-7]", False),
        ("proj", False),
        ("mlp.*_proj", True),
        ("layers.mlp", False),
        ("^layers", False),
        ("^model.language_model", True),
        ("text_encoder.model.language_model.layers.28.mlp.up_proj", True),
        ("text_encoder.language_model.model.layers.28", True),
        ("model.layers.28", True),
        ("model.layers.2", False),
    ],
)
def test_patterns_match_whole_parts(pattern, matches):
    assert user_pattern_matches(pattern, "model.language_model.layers.28.mlp.up_proj") is matches


@pytest.mark.parametrize(("name", "typo", "near"), [("flux2", "attn.too_q", "attn.to_q"), ("qwen3", "mpl", "mlp")])
def test_a_pattern_that_matches_nothing_lists_near_matches(name, typo, near, load):
    with pytest.raises(ValueError, match=f"'{typo}' matches no layer.*'{near}'"):
        load(name, FP8Config([typo]))


@pytest.mark.parametrize("kind", ggml.ENCODABLE)
def test_each_quant_type_is_read_back_by_the_gguf_package(kind, load):
    dense = load("t5", num_layers=1)
    model = load("t5", GGUFConfig(quant_type=kind), num_layers=1)
    assert list(formats(model).values()) == [kind] * 6
    for name in formats(model):
        decoded = torch.from_numpy(dequantize(model.get_submodule(name).qweight.numpy(), kind))
        assert relative_error(decoded, dense.get_submodule(name).weight) < 1.6 / 2 ** int(kind[1])


@pytest.mark.parametrize(
    ("recipe", "other", "value", "down"),
    [
        ("Q4_K_M", "Q4_K", "Q6_K", "Q6_K"),
        ("Q4_K_S", "Q4_K", "Q4_K", "Q5_K"),
        ("Q5_K_M", "Q5_K", "Q6_K", "Q6_K"),
        ("Q3_K_M", "Q3_K", "Q4_K", "Q4_K"),
    ],
)
def test_recipes_give_more_bits_to_value_and_down_projections(recipe, other, value, down, load):
    model = load("qwen3", GGUFConfig(quant_type=recipe), num_hidden_layers=1, head_dim=64)
    kinds = {name.rpartition(".")[2].removesuffix("_proj"): kind for name, kind in formats(model).items()}
    assert kinds == dict.fromkeys(("q", "k", "o", "gate", "up"), other) | {"v": value, "down": down}


def test_the_first_matching_layer_type_wins_and_overrules_a_default_skip(load):
    types = {"attn.to_q": "Q8_0", "attn": "Q5_0", "context_embedder": "Q5_1"}
    config = GGUFConfig(quant_type="Q4_0", layer_types=types, modules_to_not_convert="to_k")
    kinds = formats(load("flux2", config, num_layers=1, num_single_layers=1))
    block = [kinds.get(f"transformer_blocks.0.{name}") for name in ("attn.to_q", "attn.to_k", "attn.to_v")]
    assert block == ["Q8_0", None, "Q5_0"]
    assert (kinds["transformer_blocks.0.ff.linear_in"], kinds["context_embedder"]) == ("Q4_0", "Q5_1")


def test_a_layer_type_that_could_not_apply_is_not_ignored(load):
    with pytest.raises(ValueError, match="'embed_tokens' matches no layer of Qwen3ForCausalLM that is linear"):
        load("qwen3", GGUFConfig(quant_type="Q8_0", layer_types={"embed_tokens": "Q8_0"}))
    model = load("wan", GGUFConfig(quant_type="Q8_0", layer_types={"condition_embedder": "Q8_0"}))
    assert notes(model)["condition_embedder.time_embedder.linear_1"] == "on the model's float32 list"
    assert "condition_embedder.time_proj" in formats(model) and run(model, "wan").isfinite().all()


def test_rows_that_fit_no_block_fall_back_and_the_report_says_so(load):
    model = load("qwen3", GGUFConfig(quant_type="Q4_K"), num_hidden_layers=1, hidden_size=96, intermediate_size=40)
    layers = {layer.name.rpartition(".")[2]: layer for layer in report(model).components["model"].layers}
    assert [layers[name].format for name in ("o_proj", "q_proj", "down_proj")] == ["Q4_K", "Q5_0", "F32"]
    assert "rows of 96 fit no Q4_K block" in layers["q_proj"].note
    assert "rows of 40 fit no Q4_K block" in layers["down_proj"].note


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("config", [FP8Config(), GGUFConfig(quant_type="Q8_0")], ids=["fp8", "gguf"])
@pytest.mark.parametrize(
    ("name", "tensor"),
    [("wan", "blocks.0.attn1.to_k.weight"), ("qwen3", "model.layers.0.mlp.up_proj.weight")],
)
def test_a_weight_that_is_not_finite_is_named(name, tensor, config, value, tmp_path):
    model = build(name)
    model.get_parameter(tensor).data[3, 5] = value
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"Cannot quantize {tensor}"):
        type(model).from_pretrained(tmp_path, quantization_config=config)


@pytest.mark.parametrize("name", ["wan", "mistral3"])
def test_shards_give_what_one_file_gives(name, load, tmp_path):
    dense = load(name)
    dense.save_pretrained(tmp_path, max_shard_size="2MB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model = type(dense).from_pretrained(tmp_path, quantization_config=FP8Config(), dtype=torch.float32)
    assert torch.equal(run(model, name), run(load(name, FP8Config()), name))


@pytest.mark.parametrize(("library", "name"), [(diffusers, "wan"), (transformers, "qwen3")], ids=["wan", "qwen3"])
def test_auto_model(library, name, checkpoint):
    model = library.AutoModel.from_pretrained(str(checkpoint(name)[1]), quantization_config=FP8Config())
    assert set(formats(model).values()) == {"FP8"}


def test_a_pickled_checkpoint(load, tmp_path):
    dense = load("wan")
    dense.save_pretrained(tmp_path, safe_serialization=False)
    model = type(dense).from_pretrained(tmp_path, quantization_config=FP8Config())
    assert torch.equal(run(model, "wan"), run(load("wan", FP8Config()), "wan"))


@pytest.mark.parametrize("name", ["wan", "t5"])
def test_a_checkpoint_that_lacks_a_tensor_leaves_none_random(name, checkpoint, tmp_path):
    kind, folder = checkpoint(name)
    (path,) = shutil.copytree(folder, tmp_path / "model").glob("*.safetensors")
    tensors = safetensors.torch.load(path.read_bytes())
    del tensors[(lost := next(key for key in tensors if "norm" in key))]
    write_safetensors(path, tensors)
    with pytest.raises(ValueError, match=f"lacks {lost}"):
        kind.from_pretrained(path.parent, quantization_config=FP8Config())


def test_a_checkpoint_of_float8_weights_is_not_rounded_again(tmp_path):
    model = torch.nn.Module.to(build("wan"), torch.float8_e4m3fn)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"already quantized.*weights="):
        type(model).from_pretrained(tmp_path, quantization_config=FP8Config())
