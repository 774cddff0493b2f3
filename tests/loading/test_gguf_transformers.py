"""Published GGUF files of diffusion transformers."""

import diffusers
import numpy as np
import pytest
import torch

from diffusers_omni_quant import GGUFConfig, ggml, report
from diffusers_omni_quant.weights.checkpoints.converters import convert_rows
from diffusers_omni_quant.weights.checkpoints.stored import in_memory
from tests.support.gguf_files import write_gguf
from tests.support.models import HEADS, TRANSFORMERS, build, relative_error, run
from tests.support.published import (
    Entry,
    as_ggml_stores_them,
    assert_holds,
    careful,
    config_only,
    entry,
    formats,
    gguf_entries,
    greedy,
)


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("family", TRANSFORMERS)
def test_a_city96_file_loads_exactly_and_stays_packed(family, original_names, load_entries):
    model, choose = build(family), careful("Q5_0" if family == "z_image" else "Q4_K")
    entries, expected = gguf_entries(family, model, choose, original_names)
    loaded = load_entries(model, entries)
    kinds = {name.removesuffix(".weight"): choose(name, tensor) for name, tensor in expected.items()}
    assert formats(loaded) == {name: kind for name, kind in kinds.items() if kind.startswith("Q")} != {}
    model.load_state_dict(expected)
    assert relative_error(run(loaded, family), run(model, family)) < 1e-5
    assert_holds(loaded, expected)


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_a_stable_diffusion_cpp_file_has_packed_norms_a_prefix_and_fewer_dimensions(family, load_entries):
    layered = {"use_additional_t_cond": True} if family == "qwen_image" else {}
    model = build(family, **layered)
    entries, expected = gguf_entries(family, model, greedy("Q8_0"))
    entries = {f"model.diffusion_model.{name}": stored for name, stored in as_ggml_stores_them(entries).items()}
    assert any(stored.data.ndim == 1 and stored.kind == "Q8_0" for stored in entries.values())
    loaded = load_entries(model, entries)
    if not layered:
        model.load_state_dict(expected)
        assert relative_error(run(loaded, family), run(model, family)) < 1e-5
    assert_holds(loaded, expected)


@pytest.fixture(scope="module")
def flux2():
    model = build("flux2", num_layers=1, num_single_layers=1)
    return model, *gguf_entries("flux2", model, careful("Q4_K"))


@pytest.mark.parametrize("prefix", ["model.diffusion_model.", "diffusion_model."])
def test_an_all_in_one_file_with_newer_norm_names(prefix, flux2, load_entries):
    model, entries, expected = flux2
    entries = {prefix + name.replace(".scale", ".weight"): stored for name, stored in entries.items()}
    entries |= {name: entry(torch.ones(4), "F32") for name in ("vae.conv.bias", "text_encoders.t5.shared.weight")}
    assert_holds(load_entries(model, entries), expected)


def test_every_block_type_stays_packed(load_entries):
    model, waiting = build("qwen_image"), list(ggml.FORMATS)
    assert sum(kind.startswith("IQ") for kind in waiting) == 9
    wanted = {}

    def choose(name, tensor):
        if tensor.ndim == 2 and "blocks" in name and waiting:
            return wanted.setdefault(name.removesuffix(".weight"), waiting.pop())
        return "F16"

    entries, expected = gguf_entries("qwen_image", model, choose)
    loaded = load_entries(model, entries)
    assert not waiting
    assert formats(loaded) == wanted
    for name in wanted:
        assert np.array_equal(loaded.get_submodule(name).qweight.numpy(), entries[f"{name}.weight"].data)
    assert_holds(loaded, expected)


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "BF16"])
def test_flux1_with_its_input_layer_stored_in_rows_of_256(kind, declared, load_entries):
    model = build("flux1")
    entries, expected = gguf_entries("flux1", model, careful("Q4_K"))
    entries["img_in.weight"] = entry(model.x_embedder.weight.reshape(-1, 256), kind)
    expected["x_embedder.weight"] = entries["img_in.weight"].values().reshape(256, 64)
    metadata = {"comfy.gguf.orig_shape.img_in.weight": [256, 64]} if declared else None
    assert_holds(load_entries(model, entries, metadata), expected)


def test_a_declared_shape_of_another_size_is_refused(flux2, load_entries):
    with pytest.raises(ValueError, match=r"model\.gguf stores img_in\.weight .* real shape"):
        load_entries(*flux2[:2], {"comfy.gguf.orig_shape.img_in.weight": [3, 5]})


def test_wan_image_to_video(load_entries):
    model = build("wan", num_layers=1, image_dim=256, added_kv_proj_dim=256, in_channels=36)
    entries, expected = gguf_entries("wan", model, careful("Q6_K"))
    assert_holds(load_entries(model, entries), expected)


@pytest.mark.parametrize(("prefix", "size"), [("", 1), ("model.diffusion_model.", 1), ("", 0)])
def test_the_marker_of_qwen_image_edit_2511_sets_zero_cond_t(prefix, size, load_entries):
    model = build("qwen_image", num_layers=1)
    entries, _ = gguf_entries("qwen_image", model, careful("Q4_K"))
    assert not load_entries(model, entries).zero_cond_t
    entries["__index_timestep_zero__"] = np.zeros(size, np.float32)
    loaded = load_entries(model, {prefix + name: stored for name, stored in entries.items()})
    assert loaded.zero_cond_t and loaded.config.zero_cond_t


def test_a_split_file(flux2, tmp_path):
    model, entries, expected = flux2
    first = write_gguf(tmp_path / "parts/model.gguf", entries, tensors_per_part=12)
    assert first.name.endswith("00001-of-00003.gguf")
    config, folder = GGUFConfig(first.parent), config_only(model, tmp_path / "base")
    assert_holds(type(model).from_pretrained(folder, quantization_config=config), expected)


def test_excluded_layers_of_a_file_are_held_unpacked(flux2, load_entries):
    model, entries, expected = flux2
    loaded = load_entries(model, entries, modules_to_not_convert="to_k")
    notes = {layer.name: layer.note for layer in report(loaded).components["model"].layers}
    assert notes["transformer_blocks.0.attn.to_k"] == "excluded by 'to_k'"
    assert "transformer_blocks.0.attn.to_k" not in formats(loaded)
    assert "transformer_blocks.0.attn.to_q" in formats(loaded)
    assert_holds(loaded, expected)


def test_a_family_without_rules_goes_through_the_converter_of_diffusers(load_entries):
    model = diffusers.SD3Transformer2DModel(
        sample_size=8,
        num_layers=2,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=32,
        caption_projection_dim=64,
        pooled_projection_dim=32,
        pos_embed_max_size=8,
    )
    shapes = {
        "x_embedder.proj": (64, 16, 2, 2),
        "t_embedder.mlp.0": (64, 256),
        "t_embedder.mlp.2": (64, 64),
        "y_embedder.mlp.0": (64, 32),
        "y_embedder.mlp.2": (64, 64),
        "context_embedder": (64, 32),
        "final_layer.linear": (64, 64),
        "final_layer.adaLN_modulation.1": (128, 64),
        "joint_blocks.1.context_block.attn.qkv": (192, 64),
        "joint_blocks.1.context_block.adaLN_modulation.1": (128, 64),
    }
    layers = {"attn.qkv": (192, 64), "attn.proj": (64, 64), "mlp.fc1": (256, 64), "mlp.fc2": (64, 256)}
    for block in ("0.x_block", "0.context_block", "1.x_block"):
        shapes |= {f"joint_blocks.{block}.{k}": s for k, s in (layers | {"adaLN_modulation.1": (384, 64)}).items()}
    entries = {"pos_embed": entry(torch.randn(1, 64, 64), "F32")}
    for name, shape in shapes.items():
        entries[f"{name}.weight"] = entry(torch.randn(shape), "Q8_0" if len(shape) == 2 else "F16")
        entries[f"{name}.bias"] = entry(torch.randn(shape[0]), "F32")

    loaded = load_entries(model, entries)
    assert formats(loaded)["transformer_blocks.0.attn.to_k"] == formats(loaded)["norm_out.linear"] == "Q8_0"
    convert = diffusers.loaders.single_file_utils.convert_sd3_transformer_checkpoint_to_diffusers
    expected = convert({name: stored.values() for name, stored in entries.items()})
    assert expected.keys() == model.state_dict().keys()
    assert_holds(loaded, expected)


@pytest.mark.parametrize("name", ["SkyReelsV2Transformer3DModel", "ChronoEditTransformer3DModel"])
def test_the_descendants_of_wan_load_from_its_original_names(name, load_entries):
    model = getattr(diffusers, name)(**HEADS, num_layers=1, text_dim=256, ffn_dim=256)
    entries, expected = gguf_entries("wan", model, careful("Q8_0"))
    loaded = load_entries(model, entries)
    assert formats(loaded)["blocks.0.attn1.to_q"] == "Q8_0"
    assert_holds(loaded, expected)


@pytest.mark.parametrize(
    "change", [lambda t: t.T, lambda t: t.flip(1), lambda t: t * 2, lambda t: t + 1, lambda t: t[:, :1], lambda t: t[9]]
)
def test_a_converter_that_does_more_than_move_rows_is_refused(change):
    with pytest.raises(ValueError, match="converter"):
        convert_rows({"old": in_memory(torch.ones(4, 4))}, lambda tensors: {"new": change(tensors["old"])})


def test_wan_vace(load_entries):
    model = diffusers.WanVACETransformer3DModel(**HEADS, num_layers=1, text_dim=256, ffn_dim=256, vace_layers=[0])
    entries, expected = gguf_entries("wan", model, careful("Q4_K"))
    entries = {n.replace("proj_in", "before_proj").replace("proj_out", "after_proj"): t for n, t in entries.items()}
    assert_holds(load_entries(model, as_ggml_stores_them(entries)), expected)


def test_any_model_loads_from_a_file_with_diffusers_names(load_entries):
    model = diffusers.SanaTransformer2DModel(
        num_layers=1, num_attention_heads=2, num_cross_attention_heads=2, cross_attention_head_dim=32,
        cross_attention_dim=64, caption_channels=32,
    )  # fmt: skip
    entries, expected = gguf_entries("sana", model, greedy("Q8_0"), original_names=False)
    loaded = load_entries(model, entries)
    assert formats(loaded)["transformer_blocks.0.attn1.to_q"] == "Q8_0"
    assert_holds(loaded, expected)


def test_a_klein_file_with_the_dev_config_names_the_tensor_both_shapes_and_the_release(flux2, load_entries):
    model, entries, _ = flux2
    entries = entries | {"img_in.weight": Entry(np.zeros((3072, 256), np.uint8), "BF16")}
    with pytest.raises(ValueError, match=r"x_embedder\.weight is \(3072, 128\) in the file and \(256, 128\).*klein 4B"):
        load_entries(model, entries)
