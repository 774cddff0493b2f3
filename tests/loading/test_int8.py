"""`INT8Config`, `modules_to_convert`, and the format version that each saves as."""

import pytest
import torch

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config, report
from tests.support.exact import relative_error, rotate_exactly
from tests.support.models import ENCODERS, TRANSFORMERS, run
from tests.support.published import formats, publish

MODULATION = {"flux1": ("norm1.linear", "norm1_context.linear", "norm.linear"), "qwen_image": ("_mod.1",)}
MODULATION["z_image"] = ("adaLN_modulation.0",)


@pytest.fixture
def load(checkpoint):
    def load(name, config=None):
        kind, folder = checkpoint(name)
        return kind.from_pretrained(folder, quantization_config=config, dtype=torch.float32)

    return load


def layers(model):
    return {layer.name: layer for layer in report(model).components["model"].layers}


@pytest.mark.parametrize("name", [*TRANSFORMERS, *ENCODERS])
def test_int8_rounds_fp8_s_layers_and_the_blocks_modulation_to_the_nearest_step(name, load):
    dense, model = load(name), load(name, INT8Config())
    modulation = {n for n in layers(dense) if n.endswith(MODULATION.get(name, ())) and not n.startswith("all_final")}
    assert formats(model) == dict.fromkeys({*formats(load(name, FP8Config())), *modulation}, "INT8")
    for path in formats(model):
        layer, weight = model.get_submodule(path), dense.get_submodule(path).weight
        assert layer.product == ("dense" if path in modulation else "int8")
        exact = rotate_exactly(weight, next(group for group in (256, 64, 16) if weight.shape[1] % group == 0))
        scale = layer.scale.view(torch.float32).double()[:, None]
        assert torch.allclose(scale, exact.abs().amax(1, keepdim=True) / 127, rtol=1e-5, atol=0)
        assert (layer.qweight.view(torch.int8) - exact / scale).abs().max() < 0.501, path
    assert relative_error(run(model, name), run(dense, name)) < 0.03


def test_without_an_int8_product_the_report_says_why(load):
    layer = layers(load("qwen3", INT8Config()))["model.layers.0.mlp.up_proj"]
    assert (layer.kernel, layer.note) == ("torch decode, dense GEMM", "no INT8 product on cpu")


@pytest.mark.parametrize(
    "make", [INT8Config, FP8Config, lambda **options: GGUFConfig(quant_type="Q8_0", compute="fp8", **options)]
)
@pytest.mark.parametrize(("name", "table"), [("qwen3", "model.embed_tokens"), ("t5", "shared")])
def test_a_tied_token_table_is_packed_once_and_saved(make, name, table, load, tmp_path):
    dense, plain, model = load(name), load(name, make()), load(name, make(modules_to_convert="embed_tokens"))
    saved_bytes = report(plain).to_dict()["bytes"] - report(model).to_dict()["bytes"]
    assert saved_bytes > 0.7 * dense.get_submodule(table).weight.nbytes
    assert relative_error(model.get_submodule(table).weight, dense.get_submodule(table).weight) < 0.035
    assert model.num_parameters() == dense.num_parameters()
    assert model.num_parameters(exclude_embeddings=True) == dense.num_parameters(exclude_embeddings=True)
    model.save_pretrained(tmp_path)
    reloaded = type(model).from_pretrained(tmp_path)
    assert torch.equal(run(reloaded, name), run(model, name))
    assert report(reloaded).to_dict() == report(model).to_dict()


def test_converted_layers_stay_weight_only_and_an_exclusion_wins(load):
    model = load("qwen_image", FP8Config("txt_mod", modules_to_convert=["*_mod", "to_q"]))
    block = model.transformer_blocks[0]
    assert (block.img_mod[1].product, block.attn.to_q.product) == ("dense", "fp8")
    assert type(block.txt_mod[1]) is torch.nn.Linear
    assert "weight-only: sensitive layer" in layers(model)["transformer_blocks.0.img_mod.1"].note


def test_a_file_s_dense_layers_can_be_packed_too(load, tmp_path):
    dense = load("flux2")
    publish("flux2", dense, tmp_path / "m.gguf", "Q4_K")
    model = load("flux2", GGUFConfig(tmp_path / "m.gguf", modules_to_convert="context_embedder"))
    assert formats(model)["context_embedder"] == "Q8_0"
    assert relative_error(model.context_embedder.weight, dense.context_embedder.weight) < 0.01


def test_a_pattern_to_convert_that_matches_nothing_is_refused(load):
    with pytest.raises(ValueError, match="Did you mean 'embed_tokens'"):
        load("qwen3", INT8Config(modules_to_convert="embed_token"))
