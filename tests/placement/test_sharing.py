"""Several pipelines on one card."""

import gc
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch

from diffusers_omni_quant import fit, report
from diffusers_omni_quant.hosts.models import models_of
from diffusers_omni_quant.placement import is_placed
from tests.compatibility.subjects import draw
from tests.support.pipelines import ltx2

from .support import assert_same, load, streamed, tight

pytestmark = pytest.mark.filterwarnings("ignore:vae does not fit")


def size_of(pipeline):
    return report(pipeline).to_dict()["bytes"]


def test_a_second_pipeline_takes_the_first_one_s_encoder(card, device):
    limits = tight(load())
    first = load(device_map="auto", max_memory=limits)
    second = load({"transformer": "fp8"}, device_map="auto", max_memory=limits, text_encoder=first.text_encoder)
    resident, other = load().to(device), load("fp8").to(device)
    other.text_encoder = resident.text_encoder
    for pair in ((resident, first), (other, second), (resident, first)):
        assert_same(*pair)
        assert streamed(pair[1])
    del first, pair
    gc.collect()
    assert_same(other, second)


def test_each_gets_the_whole_card_and_a_switch_moves_its_bytes_once(card, device):
    resident, pipelines = load().to(device), [load(), load()]
    card.free = size_of(resident) * 3 // 2
    for pipeline in pipelines:
        fit(pipeline)
    for pipeline in pipelines * 2:
        before = card.uploaded
        assert_same(resident, pipeline)
        assert 0 < card.uploaded - before <= size_of(pipeline) and not streamed(pipeline)
    before = card.uploaded
    assert_same(resident, pipeline)
    assert card.uploaded == before


def test_a_program_that_takes_the_room_during_a_fit_only_means_more_streaming(card, device, monkeypatch):
    pipeline = load()
    card.free = tight(pipeline)[0]
    with monkeypatch.context() as patch:
        patch.setattr(card, "capacity", lambda: 2**30)
        fit(pipeline)
    assert_same(load().to(device), pipeline)
    assert streamed(pipeline)


def test_nothing_makes_way_while_there_is_room(card):
    pipelines = [fit(load()), fit(load())]
    before = card.uploaded
    for pipeline in pipelines:
        draw(pipeline)
    assert card.uploaded == before and not card.pinned


def test_two_threads_take_turns(card, device):
    resident, pipelines = load().to(device), [load(), load()]
    card.free = tight(resident)[0]
    with ThreadPoolExecutor(2) as pool:
        assert all(torch.equal(each, draw(resident)) for each in pool.map(draw, list(map(fit, pipelines))))


def test_a_model_may_call_another_pipeline_s(card, device):
    resident, outer, inner = load().to(device), load(), load()
    limits, seen = tight(resident), []
    card.free = 2 * limits[0]
    fit(outer, limits), fit(inner, limits)
    with outer.transformer.transformer_blocks[0].register_forward_hook(lambda *_: seen.append(draw(inner))):
        assert torch.equal(assert_same(resident, outer), seen[0])


def test_moving_one_model_concerns_that_model(device):
    resident, pipeline = load().to(device), load()
    draw(fit(pipeline, tight(pipeline)))
    pipeline.text_encoder.to(device)
    assert_same(resident, pipeline)
    assert [name for name, model in models_of(pipeline).items() if not is_placed(model)] == ["text_encoder"]
    assert streamed(pipeline)


def test_a_vae_that_is_moved_to_the_gpu_still_gets_room(card, device):
    resident, pipeline = load().to(device), load()
    card.free = size_of(pipeline)
    fit(pipeline).vae.to(device)
    pipeline.vae.decoder.conv_out.register_forward_hook(lambda *_: card.demand(card.free * 2 // 3))
    assert_same(resident, pipeline)


def test_a_model_of_a_placed_pipeline_can_be_given_limits_of_its_own(device):
    resident, pipeline = load().to(device), fit(load())
    fit(pipeline.transformer, tight(pipeline))
    assert_same(resident, pipeline)
    assert streamed(pipeline) and not streamed(pipeline, "text_encoder")


def test_a_module_inside_a_placed_model_stays_with_that_model(device):
    resident, pipeline = load().to(device), load()
    inner = fit(pipeline, tight(pipeline)).text_encoder.model
    fit(inner, tight(resident))
    assert_same(resident, pipeline)
    assert not is_placed(inner) and inner.device == device


def test_from_pipe_places_a_model_that_it_adds(device):
    resident, pipeline = load().to(device), load()
    fit(pipeline, tight(pipeline))
    other = diffusers.Flux2Pipeline.from_pipe(pipeline, transformer=load().transformer)
    for each in (other, pipeline):
        assert_same(resident, each)
        assert streamed(each)


def test_ltx2_in_two_stages(card, device):
    from diffusers.pipelines.ltx2.latent_upsampler import LTX2LatentUpsamplerModel

    def video(place):
        pipeline = place(ltx2())
        upsampler = LTX2LatentUpsamplerModel(in_channels=4, mid_channels=32, num_blocks_per_stage=1)
        upsampling = place(diffusers.LTX2LatentUpsamplePipeline(vae=pipeline.vae, latent_upsampler=upsampler))
        settings = {"prompt": "a", "num_frames": 5, "num_inference_steps": 1, "max_sequence_length": 8}
        settings |= {"guidance_scale": 1.0, "generator": torch.Generator().manual_seed(0), "return_dict": False}
        latents, sound = pipeline(height=32, width=32, output_type="latent", **settings)
        (latents,) = upsampling(latents=latents, output_type="latent", return_dict=False)
        return pipeline(latents=latents, audio_latents=sound, height=64, width=64, output_type="pt", **settings)[0]

    expected = video(lambda pipeline: pipeline.to(device))
    card.free = size_of(ltx2()) * 3 // 4
    assert torch.equal(video(fit), expected) and card.pinned
