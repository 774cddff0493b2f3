"""Weights that are read from a file as they run."""

import shutil

import psutil
import pytest
import torch

from diffusers_omni_quant import fit, quantize
from diffusers_omni_quant.placement import footprint_of
from tests.compatibility.subjects import draw
from tests.support.shallow import SHALLOW

from .support import assert_same, load, members_of, tight

pytestmark = pytest.mark.filterwarnings("ignore:vae does not fit", "ignore:.*beyond its limit")


@pytest.fixture
def pair(device, tmp_path):
    (resident := load()).save_pretrained(tmp_path)
    return resident.to(device), load(None, tmp_path, device_map="auto", max_memory=tight(resident) | {"cpu": 1_500_000})


def test_packed_weights_share_one_read_only_mapping_and_dense_ones_another(pair, tmp_path):
    assert_same(*pair)
    process, path = psutil.Process(), str(tmp_path / "transformer/diffusion_pytorch_model.safetensors")
    assert sorted(each.perms for each in process.memory_maps(grouped=False) if each.path == path) == ["r--s", "rw-p"]
    assert sum(each.path == path for each in process.open_files()) <= 2


def in_memory(pipeline):
    return members_of(pipeline)[0].placements[-1].bytes_in_memory()


@pytest.mark.parametrize("source", ["a saved folder", "the cache"])
@pytest.mark.parametrize("cpu", [200_000, 2_000_000])
def test_the_cpu_s_limit_holds_for_weights_that_are_not_packed_too(source, cpu, device, tmp_path):
    (resident := load()).save_pretrained(tmp_path)
    for name in ("transformer", "text_encoder") if source == "the cache" else ():
        shutil.rmtree(tmp_path / name)
        shutil.copytree(SHALLOW / name, tmp_path / name)
    limits = tight(resident) | {"cpu": cpu}
    placed = load("int8", tmp_path, device_map="auto", max_memory=limits)
    assert in_memory(placed) <= cpu
    assert_same(resident.to(device), fit(placed, limits))
    assert in_memory(placed) <= cpu


def test_weights_that_are_cast_as_they_load_do_not_count_as_their_file_s():
    with pytest.raises(ValueError, match="CPU memory"):
        load(None, device_map="auto", max_memory=tight(load(None)) | {"cpu": 500_000}, dtype=torch.float16)


def test_a_write_to_a_mapped_weight_reaches_neither_the_file_nor_another_pipeline(device, tmp_path):
    (resident := load()).save_pretrained(tmp_path)
    limits = tight(resident) | {"cpu": 200_000}
    written, other = (load(None, tmp_path, device_map="auto", max_memory=limits) for _ in range(2))
    written.transformer.x_embedder.weight.data.zero_()
    assert not torch.equal(draw(written), assert_same(resident.to(device), other))
    assert_same(resident, load(None, tmp_path).to(device))


def test_load_state_dict(pair):
    other = load(None)
    for weight in other.transformer.parameters():
        weight.data += torch.randn_like(weight) * weight.std() / 2
    state, before = quantize(other, "int8").transformer.state_dict(), assert_same(*pair)
    for each in pair:
        each.transformer.load_state_dict(state)
    for _ in range(2):
        assert not torch.equal(assert_same(*pair), before)


def test_saving_into_the_source_folder(pair, tmp_path):
    pair[1].save_pretrained(tmp_path)
    assert_same(*pair)
    assert_same(pair[0], load(None, tmp_path).to(pair[0].device))


def test_a_model_that_is_moved_to_the_cpu_needs_its_file_no_more(pair, tmp_path):
    pair[1].transformer.to("cpu")
    (tmp_path / "transformer/diffusion_pytorch_model.safetensors").write_bytes(b"")
    pair[1].transformer.to(pair[0].device)
    assert_same(*pair)


def test_a_change_to_a_file_that_transformers_has_mapped_is_noticed(tmp_path):
    shutil.copytree(SHALLOW, tmp_path, dirs_exist_ok=True)
    limits = tight(load(None)) | {"cpu": 500_000}
    draw(pipeline := load(None, tmp_path, device_map="auto", max_memory=limits, dtype=torch.bfloat16))
    (tmp_path / "text_encoder/model.safetensors").write_bytes(b"")
    for call in (lambda: draw(pipeline), pipeline.text_encoder.state_dict):
        with pytest.raises(ValueError, match=r"model\.safetensors changed"):
            call()


def test_saving_a_dense_pipeline_over_the_files_that_it_maps(tmp_path):
    shutil.copytree(SHALLOW, tmp_path, dirs_exist_ok=True)
    limits = tight(load(None)) | {"cpu": 500_000}
    before = draw(pipeline := load(None, tmp_path, device_map="auto", max_memory=limits, dtype=torch.bfloat16))
    pipeline.save_pretrained(tmp_path)
    assert torch.equal(draw(pipeline), before)


def test_memory_that_is_merely_borrowed_does_not_count_as_a_file_s():
    """That is what transformers gives on Windows."""
    layer = torch.nn.Linear(4, 4, bias=False)
    layer.weight.data = torch.frombuffer(bytearray(64), dtype=torch.float32).view(4, 4)
    assert [part.in_file for part in footprint_of("text_encoder", layer).parts] == [0]
