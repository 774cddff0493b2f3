"""Text encoders from llama.cpp's files."""

import pytest
import torch

from diffusers_omni_quant import GGUFConfig, report
from tests.support.gguf_files import write_gguf
from tests.support.models import ENCODERS, build, inputs, relative_error, run
from tests.support.published import (
    assert_holds,
    careful,
    config_only,
    entry,
    formats,
    gguf_entries,
    greedy,
    mmproj_entries,
    publish,
)

IMAGE = {
    "input_ids": torch.tensor([[30, 7, 5, 8, 31]]),
    "mm_token_type_ids": torch.tensor([[0, 0, 1, 0, 0]]),
    "pixel_values": torch.linspace(-1, 1, 4 * 1176).view(4, 1176),
    "image_grid_thw": torch.tensor([[1, 2, 2]]),
}


@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_loads_exactly_with_its_token_table_packed(family, load_entries):
    model = build(family)
    entries, expected = gguf_entries(family, model, careful("Q6_K"))
    loaded = load_entries(model, entries)
    assert loaded.get_input_embeddings().format == "Q6_K"
    file_bytes = sum(stored.data.nbytes for stored in entries.values())
    assert file_bytes <= report(loaded).to_dict()["bytes"] < 1.02 * file_bytes  # With a GPU, rows get scales.
    model.load_state_dict(expected, strict=False)
    assert relative_error(run(loaded, family), run(model, family)) < 1e-5
    assert_holds(loaded, expected)


@pytest.mark.parametrize("family", ["mistral3", "qwen3", "t5"])
def test_a_file_with_the_names_of_transformers_is_not_permuted(family, load_entries):
    model = build(family)
    entries, expected = gguf_entries(family, model, greedy("Q8_0"), original_names=False)
    entries = {name.replace("language_model.", ""): stored for name, stored in entries.items()}
    assert_holds(load_entries(model, entries), expected)


@pytest.mark.parametrize("architecture", ["llama", "mistral3"])
def test_mistral_generates_the_same_tokens_under_either_tag(architecture, tmp_path):
    model, path = build("mistral3"), tmp_path / "mistral.gguf"
    assert model.config.text_config.head_dim != 256 // 4
    model.load_state_dict(publish("mistral3", model, path, architecture=architecture), strict=False)
    loaded = type(model).from_pretrained(
        config_only(model, tmp_path), quantization_config=GGUFConfig(path), dtype=torch.float32
    )
    prompt = {"input_ids": torch.tensor([[1, 40, 41, 42]]), "max_new_tokens": 5}
    assert torch.equal(loaded.generate(**prompt), model.generate(**prompt))


@pytest.mark.parametrize("with_ends", [True, False])
@torch.no_grad()
def test_a_30_layer_mistral_file_gives_state_30_of_the_40_layer_model(with_ends, load_entries):
    model = build("mistral3", num_hidden_layers=40, hidden_size=64, intermediate_size=64, head_dim=32)
    entries, expected = gguf_entries("mistral3", model, careful("Q8_0"))
    dropped = (*(f"blk.{index}." for index in range(30, 40)), *(() if with_ends else ("output",)))
    entries = {name: stored for name, stored in entries.items() if not name.startswith(dropped)}
    loaded = load_entries(model, entries | {"tekken_model": entry(torch.ones(100), "F16")})
    model.load_state_dict(expected, strict=False)
    actual, wanted = (m(**inputs("mistral3"), use_cache=False).hidden_states for m in (loaded, model))
    for index in (10, 20, 30):
        assert relative_error(actual[index], wanted[index]) < 1e-5
    with pytest.raises(RuntimeError, match=r"layers\.30 .* not in model\.gguf.*whole language model"):
        actual[31].sum()
    with pytest.raises(RuntimeError, match=r"not in model\.gguf"):
        loaded.generate(torch.tensor([[1, 40]]), max_new_tokens=1)


def test_a_tied_head_shares_the_packed_table(load_entries):
    model = build("qwen3")
    entries, expected = gguf_entries("qwen3", model, careful("Q6_K"))
    loaded = load_entries(model, entries)
    assert loaded.lm_head.qweight is loaded.model.embed_tokens.qweight
    assert_holds(loaded, expected | {"lm_head.weight": expected["model.embed_tokens.weight"]})


def test_a_file_that_is_all_bf16(load_entries):
    model = build("qwen3", num_hidden_layers=1)
    entries, expected = gguf_entries("qwen3", model, careful("BF16"))
    assert_holds(load_entries(model, entries), expected | {"lm_head.weight": expected["model.embed_tokens.weight"]})


def test_a_file_that_has_its_own_head_is_believed_over_a_tied_config(load_entries):
    model = build("qwen3")
    entries, expected = gguf_entries("qwen3", model, careful("Q6_K"))
    head = entry(model.lm_head.weight, "Q8_0")
    assert_holds(load_entries(model, entries | {"output.weight": head}), expected | {"lm_head.weight": head.values()})


def test_an_encoder_class_ignores_the_decoder_of_a_whole_t5_file(load_entries):
    model = build("t5")
    entries, expected = gguf_entries("t5", model, careful("Q8_0"))
    extra = {name: entry(torch.ones(32, 32), "Q8_0") for name in ("dec.blk.0.attn_q.weight", "output.weight")}
    assert_holds(load_entries(model, entries | extra), expected)


@pytest.fixture
def qwen_vl(tmp_path):
    """The model with the weights of its main file, and a function that loads that file."""
    model, path = build("qwen2_5_vl", num_hidden_layers=1), tmp_path / "files/Qwen2.5-VL-Q8_0.gguf"
    model.load_state_dict(publish("qwen2_5_vl", model, path), strict=False)
    folder = config_only(model, tmp_path / "base")

    def load(**options):
        return type(model).from_pretrained(folder, quantization_config=GGUFConfig(path, **options), dtype=torch.float32)

    return model, load


@pytest.mark.parametrize(("place", "old_names"), [("files", False), ("files", True), ("elsewhere", False)])
@torch.no_grad()
def test_the_vision_tower_comes_from_the_mmproj_file(place, old_names, qwen_vl, tmp_path):
    model, load = qwen_vl
    entries, expected = mmproj_entries(model, old_names)
    path = write_gguf(tmp_path / place / "mmproj-F16.gguf", entries, architecture="clip")
    loaded = load(mmproj=path if place == "elsewhere" else None)
    assert formats(loaded)["model.visual.blocks.0.attn.qkv"] == "Q8_0"
    model.load_state_dict(expected, strict=False)
    assert relative_error(loaded(**IMAGE).logits, model(**IMAGE).logits) < 1e-5
    assert_holds(loaded, expected)


def test_without_an_mmproj_file_text_works_and_an_image_says_what_is_missing(qwen_vl):
    model, load = qwen_vl
    loaded = load()
    assert not list(loaded.model.visual.parameters())
    assert relative_error(run(loaded, "qwen2_5_vl"), run(model, "qwen2_5_vl")) < 1e-5
    with pytest.raises(RuntimeError, match=r"model\.visual .* not in Qwen2\.5-VL-Q8_0\.gguf.*GGUFConfig\(mmproj="):
        loaded(**IMAGE)


def test_a_language_model_named_as_the_mmproj_is_refused(qwen_vl, tmp_path):
    with pytest.raises(ValueError, match="not a vision tower"):
        qwen_vl[1](mmproj=tmp_path / "files/Qwen2.5-VL-Q8_0.gguf")


def test_an_mmproj_of_another_kind_of_model_is_refused(qwen_vl, tmp_path):
    path = write_gguf(tmp_path / "mmproj-other.gguf", {"resampler.query": entry(torch.ones(4), "F32")})
    with pytest.raises(ValueError, match=r"mmproj-other\.gguf has .* not understood .*resampler"):
        qwen_vl[1](mmproj=path)


def test_only_a_model_that_has_an_mmproj_takes_one(load_entries):
    model = build("qwen3", num_hidden_layers=1)
    with pytest.raises(ValueError, match="Qwen3 model takes no mmproj"):
        load_entries(model, gguf_entries("qwen3", model, careful("Q6_K"))[0], mmproj="mmproj.gguf")


def test_a_qwen3_file_is_not_taken_for_mistral(load_entries):
    entries, _ = gguf_entries("qwen3", build("qwen3"), careful("Q6_K"))
    with pytest.raises(ValueError, match=r"model\.gguf holds a Qwen3 model"):
        load_entries(build("mistral3"), entries)
