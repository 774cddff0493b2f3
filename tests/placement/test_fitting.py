"""Every picture here has to equal the resident one, bit for bit."""

import copy
import gc
import json

import diffusers
import psutil
import pytest
import torch

from diffusers_omni_quant import GGUFConfig, export_gguf, fit, miniature, pipeline_config, report
from diffusers_omni_quant.hosts.models import models_of
from diffusers_omni_quant.placement import Home, assign_homes, take_limits
from diffusers_omni_quant.placement.limits import tensors_of
from diffusers_omni_quant.placement.members import member_of
from diffusers_omni_quant.reporting.preview import foresee_pipeline
from tests.compatibility.subjects import draw, lora_weights, prefixed
from tests.support.pipelines import build_pipeline, picture
from tests.support.shallow import OUT_LAYERS, SHALLOW

from .support import assert_same, hooks, load, streamed, tight

# The test card's estimates are for a smaller picture. One tile covers the whole of this one.
pytestmark = pytest.mark.filterwarnings("ignore:vae does not fit")


@pytest.fixture
def pair(device):
    resident, pipeline = load().to(device), load()
    fit(pipeline, tight(pipeline))
    return resident, pipeline


@pytest.mark.parametrize("spec", [None, "int8", "Q4_K"])
def test_a_load_streams_within_its_budget(card, device, spec):
    resident = load(spec).to(device)
    limits = tight(resident)
    pipeline = load(spec, device_map="auto", max_memory=limits)
    for _ in range(2):
        assert_same(resident, pipeline)
    assert 0 < card.peak <= limits[0] and streamed(pipeline) and "streamed" in str(report(pipeline))
    assert report(pipeline).components["transformer"].blocks == report(resident).components["transformer"].blocks


@pytest.mark.parametrize("name", ["flux1", "qwen_image", "z_image", "wan"])
def test_other_pipeline_classes(card, device, tmp_path, name):
    build_pipeline(name).save_pretrained(tmp_path)
    resident = load("int8", tmp_path).to(device)
    pipeline = load("int8", tmp_path, device_map="auto", max_memory=tight(resident))
    assert torch.equal(picture(pipeline), picture(resident))
    assert card.peak <= tight(resident)[0] and hooks(pipeline)


def test_what_fits_is_resident_and_never_moves(card, device):
    pipeline = load(device_map="auto")
    before = card.uploaded
    assert_same(load().to(device), pipeline)
    assert not card.pinned and card.uploaded == before and not streamed(pipeline)


def test_without_cuda_it_is_a_plain_move(monkeypatch, device):
    monkeypatch.setattr("diffusers_omni_quant.placement.card.find_card", lambda index: None)
    pipeline = load(device_map="auto", max_memory={0: "1KiB"})
    assert not hooks(pipeline) and pipeline.device.type == device.type


def test_a_second_fit_takes_the_new_budget(card, pair):
    resident, pipeline = pair
    small, most = tight(resident)[0], streamed(pipeline)
    for limit in (small + most // 2, 2**33, small):
        fit(pipeline, {0: limit})
        card.peak = 0
        assert_same(resident, pipeline)
        assert card.peak <= limit and bool(streamed(pipeline)) == (limit < 2**33)


def loaded_in_one_allocation(card):
    pipeline = load()
    for tensor in tensors_of(models_of(pipeline).values()):
        tensor.data = card.into_gaps(tensor.data)
    card.join_allocations()
    return pipeline


def test_weights_that_stay_do_not_hold_the_memory_of_those_that_left(card, device):
    resident, pipeline = load().to(device), loaded_in_one_allocation(card)
    fit(pipeline, {0: tight(resident)[0] + card.allocated() // 2})
    assert card.allocated() and card.pinned and not card.fragmented()
    assert_same(resident, pipeline)


def test_memory_that_another_tensor_holds_is_warned_of(card, device):
    other = card.empty_like(torch.empty(1))
    resident, pipeline = load().to(device), loaded_in_one_allocation(card)
    with pytest.warns(UserWarning, match="keeps it around other tensors"):
        fit(pipeline, {0: tight(resident)[0] + card.allocated() // 2})
    assert card.holds(other)
    assert_same(resident, pipeline)


def test_adapters_after_placement(pair):
    resident, pipeline = pair
    seen = [assert_same(*pair)]
    first, second = (prefixed("transformer", lora_weights(resident.transformer, seed)) for seed in (1, 2))
    for change in (
        lambda each: each.load_lora_weights(dict(first), "a"),
        lambda each: each.load_lora_weights(dict(second), "a", hotswap=True),
        lambda each: (each.fuse_lora(lora_scale=0.5), each.unload_lora_weights()),
    ):
        for each in pair:
            change(each)
        seen.append(assert_same(*pair))
        assert not torch.equal(seen[-1], seen[-2]) and streamed(pipeline)


def test_fusing_into_dense_weights_reaches_both_copies(device):
    weights = prefixed("transformer", lora_weights(load().transformer))
    resident, pipeline = load(None).to(device), load(None)
    fit(pipeline, {0: tight(pipeline)[0] * 2})
    plain = assert_same(resident, pipeline)
    for each in (resident, pipeline):
        each.load_lora_weights(dict(weights), "a")
    assert_same(resident, pipeline)
    for each in (resident, pipeline):
        each.fuse_lora()
        each.unload_lora_weights()
    for _ in range(2):
        fused = assert_same(resident, pipeline)
    assert (fused - plain).abs().max() > 0.02


def test_saving_and_loading_a_placed_pipeline(pair, tmp_path):
    resident, pipeline = pair
    draw(pipeline)
    pipeline.save_pretrained(tmp_path)
    assert_same(*pair)
    assert_same(resident, load(None, tmp_path, device_map="auto", max_memory=tight(resident)))


def test_from_pipe_shares_the_placement(pair):
    resident, pipeline = pair
    other = diffusers.Flux2Pipeline.from_pipe(pipeline)
    assert_same(resident, other)
    assert_same(resident, pipeline)
    assert streamed(other) and streamed(pipeline)


def test_a_step_cache(device, tmp_path):
    build_pipeline("flux1").save_pretrained(tmp_path)
    resident = load("int8", tmp_path).to(device)
    pipeline = load("int8", tmp_path, device_map="auto", max_memory=tight(resident))
    uncached = picture(load("int8", tmp_path).to(device), num_inference_steps=4)
    for each in (resident, pipeline):
        each.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1e3))
    cached = picture(pipeline, num_inference_steps=4)
    assert torch.equal(cached, picture(resident, num_inference_steps=4)) and not torch.equal(cached, uncached)


def test_a_modular_pipeline(device, tmp_path):
    index = json.loads((SHALLOW / "model_index.json").read_text())
    for name in (name for name in index if not name.startswith("_")):
        spec = {"pretrained_model_name_or_path": str(SHALLOW), "subfolder": name, "type_hint": index[name][:2]}
        index[name].append(spec)
    index |= {"_class_name": "Flux2ModularPipeline", "_blocks_class_name": "Flux2AutoBlocks"}
    (tmp_path / "modular_model_index.json").write_text(json.dumps(index))

    def drawn(**options):
        pipeline = diffusers.ModularPipeline.from_pretrained(tmp_path, device_map="auto", **options)
        pipeline.load_components(dtype=torch.float32, quantization_config=pipeline_config("int8"))
        settings = (
            miniature.SETTINGS | OUT_LAYERS | {"output_type": "pt", "max_sequence_length": 16, "output": "images"}
        )
        return pipeline(prompt="a", generator=torch.Generator().manual_seed(0), **settings), streamed(pipeline)

    (expected, none), (actual, some) = drawn(), drawn(max_memory=tight(load()))
    assert torch.equal(actual, expected) and some and not none


def test_compiled_blocks(pair):
    torch.compiler.reset()
    draw(pair[1])
    for each in pair:
        each.transformer.compile_repeated_blocks(backend="eager", fullgraph=True)
    assert_same(*pair)


def test_an_interrupted_call(pair):
    def interrupt(*_):
        raise KeyboardInterrupt

    block = pair[1].transformer.single_transformer_blocks[0]
    with block.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        draw(pair[1])
    assert_same(*pair)


def test_a_copy_is_a_plain_model(pair, device):
    resident, pipeline = pair
    draw(pipeline)
    expected = draw(resident)
    resident.transformer = copy.deepcopy(pipeline.transformer).to(device)
    assert not hooks(resident) and torch.equal(draw(resident), expected) and torch.equal(draw(pipeline), expected)


@pytest.mark.parametrize(
    "method", ["to", "enable_model_cpu_offload", pytest.param("enable_sequential_cpu_offload", marks=pytest.mark.gpu)]
)
def test_other_placements_undo_ours(pair, device, method):
    resident, pipeline = pair
    draw(pipeline)
    getattr(pipeline, method)(device=device)
    assert not hooks(pipeline)
    # Sequential offload takes the stock forward, which rounds differently.
    assert (draw(pipeline) - draw(resident)).abs().mean() <= (0.01 if "sequential" in method else 0)
    fit(pipeline, tight(resident))
    assert_same(*pair)
    assert streamed(pipeline)


def test_deleting_the_pipeline_frees_everything(card):
    pipeline = load(device_map="auto", max_memory=tight(load()))
    draw(pipeline)
    assert card.allocated() and card.pinned
    del pipeline
    gc.collect()
    assert not card.allocated() and not card.pinned


def test_it_runs_where_pinning_fails(card, device, monkeypatch):
    monkeypatch.setattr(card, "pin", lambda memory: False)
    assert_same(load().to(device), load(device_map="auto", max_memory=tight(load())))


def test_a_call_that_needs_more_than_was_estimated_gets_it(card, device):
    resident, pipeline = load().to(device), load()
    size, limit = report(pipeline).components["transformer"].bytes, report(pipeline).to_dict()["bytes"]
    fit(pipeline, {0: limit})
    assert_same(resident, pipeline, height=16, width=16)
    before, needs = streamed(pipeline), [limit - size * 7 // 8]
    pipeline.transformer.proj_out.register_forward_hook(lambda *_: card.demand(needs[0]))
    assert_same(resident, pipeline, height=16, width=16)
    assert streamed(pipeline) > before

    needs[0] = 2**30
    with pytest.raises(torch.OutOfMemoryError, match=r"transformer needs about .* still usable"):
        draw(pipeline)
    needs[0] = 0
    assert_same(resident, pipeline)


def test_the_vae_is_tiled_only_where_it_has_to_be(card, device):
    pipeline = load()
    fit(pipeline, {0: report(pipeline).to_dict()["bytes"] * 4 // 5})
    vae, needs = pipeline.vae, [2**30]
    vae.decoder.conv_out.register_forward_hook(lambda *_: card.demand(0 if vae.use_tiling else needs[0]))
    with pytest.warns(UserWarning, match="in tiles"):
        draw(pipeline)
    assert "in tiles" in report(pipeline).components["vae"].note and not vae.use_tiling
    needs[0] = 0
    assert_same(load().to(device), pipeline, height=16, width=16)
    assert not report(pipeline).components["vae"].note


def test_too_little_host_memory_is_named_before_any_read_and_a_folder_helps(device, tmp_path, monkeypatch):
    resident = load().to(device)
    limits = tight(resident) | {"cpu": 0}
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"CPU memory.*offload_folder"):
        patch.setattr("diffusers_omni_quant.pipeline.loading._load_model", None)
        load(device_map="auto", max_memory=limits)
    assert_same(resident, load(device_map="auto", max_memory=limits, offload_folder=tmp_path / "new"))
    assert not list((tmp_path / "new").iterdir())


def test_mapped_weights_do_not_count_twice_as_free_host_memory(tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(2**28)
    mapped = torch.from_file(str(tmp_path / "sparse"), shared=True, size=2**28, dtype=torch.uint8)
    assert take_limits(None, [mapped] * 2**13).cpu < psutil.virtual_memory().total


@pytest.mark.gpu
def test_a_second_fit_does_not_take_pinned_weights_for_a_file_s(pair):
    with pytest.raises(ValueError, match=r"CPU memory.*offload_folder"):
        fit(pair[1], tight(pair[0]) | {"cpu": 0})
    assert_same(*pair)


def test_weights_are_read_from_their_file_until_it_changes(card, device, tmp_path):
    export_gguf(SHALLOW, path := tmp_path / "model.gguf", quant_type="Q4_K")
    spec = {"transformer": GGUFConfig(path)}
    resident = load(spec).to(device)
    footprints = foresee_pipeline(SHALLOW, spec, torch.float32).footprints
    host = sum(part.size - part.in_file for footprint in footprints.values() for part in footprint.parts)
    pipeline = load(spec, device_map="auto", max_memory=tight(resident) | {"cpu": host})
    assert_same(resident, pipeline)
    path.write_bytes(b"other")
    with pytest.raises(ValueError, match=r"model\.gguf changed"):
        draw(pipeline)


@pytest.mark.parametrize("spec", ["int8", "Q4_K"])
def test_a_preview_agrees_with_the_load(spec):
    limit = tight(load(spec))[0] * 2
    footprints = foresee_pipeline(SHALLOW, spec, torch.float32).footprints
    homes = assign_homes(footprints, limit, 2**40, False)
    pipeline = load(spec, device_map="auto", max_memory={0: limit})
    for name, footprint in footprints.items():
        parts = member_of(getattr(pipeline, name)).parts.values()
        foreseen = [(part.size, homes[part] is Home.GPU) for part in footprint.parts]
        assert foreseen == [(part.size, part.copy is None) for part in parts]


@pytest.mark.parametrize(("limits", "cause"), [("8GiB", "dict"), ({"gpu": 1}, "'gpu'"), ({0: "8 gigs"}, "8 gigs")])
def test_bad_limits_change_nothing(pair, limits, cause):
    with pytest.raises(ValueError, match=cause):
        fit(pair[1], limits)
    with pytest.raises(ValueError, match="needs at least"):
        fit(pair[1], {0: "1KiB"})
    assert_same(*pair)


def test_a_call_in_inference_mode_leaves_the_weights_as_they_were():
    fit(pipeline := load(), tight(pipeline))
    with torch.inference_mode():
        draw(pipeline)
    assert streamed(pipeline) and not any(weight.is_inference() for weight in pipeline.transformer.parameters())


@pytest.mark.parametrize("at_load", [True, False])
def test_a_pipeline_that_was_loaded_in_inference_mode(at_load, device):
    limits = tight(resident := load())
    with torch.inference_mode():
        pipeline = load(device_map="auto", max_memory=limits) if at_load else load(dtype=torch.float32)
    assert_same(resident.to(device), pipeline if at_load else fit(pipeline, limits))
    assert streamed(pipeline)
