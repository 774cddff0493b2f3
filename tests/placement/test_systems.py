"""Windows, containers and unified memory, by standing in for what `system.py` reads."""

import contextlib
import os
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from diffusers_omni_quant import fit, report
from diffusers_omni_quant.placement import system, take_limits
from diffusers_omni_quant.placement.card import Card
from diffusers_omni_quant.weights.sources import File
from tests.compatibility.subjects import draw

from .support import assert_same, load, members_of, streamed, tight

GIB = 2**30
pytestmark = pytest.mark.filterwarnings("ignore:vae does not fit")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """One with 64 GiB, of which 58 are free, and with the files under the folder that this gives."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=58 * GIB))
    monkeypatch.setattr(system, "PROC", tmp_path)
    monkeypatch.setattr(system, "CGROUPS", tmp_path)
    return tmp_path


@pytest.fixture
def driver(monkeypatch, machine):
    """Gives a real `Card` over a driver that has 8 GiB free."""

    def card(is_integrated=False, **runtime):
        properties = SimpleNamespace(total_memory=64 * GIB, is_integrated=is_integrated)
        answers = {"get_device_properties": properties, "mem_get_info": (8 * GIB, 64 * GIB), "memory_reserved": 0}
        answers |= {"get_per_process_memory_fraction": 1.0, "memory_stats_as_nested_dict": {}}
        answers |= {"cudart": SimpleNamespace(**runtime), "device": contextlib.nullcontext()}
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        monkeypatch.setattr(Card, "_pinned", 0)
        made = Card(0)
        monkeypatch.setattr("diffusers_omni_quant.placement.card.find_card", lambda index: made)
        return made

    return card


V2 = {"memory.max": 24 * GIB, "memory.current": 10 * GIB, "memory.stat": f"anon 1\ninactive_file {6 * GIB}"}
V1 = {"memory.limit_in_bytes": 24 * GIB, "memory.usage_in_bytes": 10 * GIB}
V1 |= {"memory.stat": f"total_active_file {6 * GIB}"}


@pytest.mark.parametrize(
    ("groups", "folder", "files"),
    [("0::/", "", V2), ("0::/pods/one", "pods", V2), ("2:cpu:/\n1:memory:/docker/one", "memory", V1)],
)
def test_a_container_s_limit_counts_and_its_page_cache_is_free(machine, groups, folder, files):
    (machine / "cgroup").write_text(groups)
    (machine / folder / "one").mkdir(parents=True)
    (machine / folder / "one/memory.max").write_text("max\n")
    for name, text in files.items():
        (machine / folder / name).write_text(f"{text}\n")
    assert take_limits(None).cpu == 20 * GIB - system.PROCESS_MARGIN and system.total_memory() == 24 * GIB


@pytest.mark.parametrize("given", [None, {0: "20GiB"}, {0: "60GiB", "cpu": "60GiB"}])
def test_unified_memory_has_one_budget(driver, given):
    driver(is_integrated=True)
    limits = take_limits(given)
    assert limits.gpu + limits.cpu == 58 * GIB - system.PROCESS_MARGIN and limits.gpu >= 20 * GIB


def test_unified_memory_holds_no_weight_twice(card, device):
    resident, pipeline = load().to(device), load()
    card.is_unified = True
    assert_same(resident, fit(pipeline, {0: 2 * tight(pipeline)[0]}))
    parts = [part for member in members_of(pipeline) for part in member.resident_parts]
    assert parts and not any(part.copy for part in parts) and not card.pinned


@pytest.mark.parametrize(("platform", "release"), [("win32", "11"), ("linux", "6.6.87.2-microsoft-standard-WSL2")])
def test_the_windows_driver_keeps_its_margin_and_part_of_what_can_be_pinned(driver, monkeypatch, platform, release):
    card = driver(cudaHostRegister=lambda *_: 0)
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr("platform.release", lambda: release)
    with pytest.warns(UserWarning, match="would not pin"):
        pinned = sum(card.pin(SimpleNamespace(data_ptr=int, nbytes=GIB)) for _ in range(56))
    assert pinned == 25 and card.capacity() == 8 * GIB - 700 * 2**20


def test_on_windows_a_program_that_takes_memory_between_two_steps_is_made_room_for(card, device, monkeypatch):
    def take_memory(pipeline, step, timestep, tensors):
        card.free = report(pipeline).components["transformer"].bytes
        card.demand = lambda size: None  # The driver would page.
        return tensors

    monkeypatch.setattr(system, "has_windows_driver", lambda: True)
    pipeline = fit(load())
    assert torch.equal(draw(pipeline, callback_on_step_end=take_memory), draw(load().to(device)))
    assert streamed(pipeline)


def test_a_refused_pin_leaves_no_error_where_fills_launch_no_kernel(driver):
    class Launches(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if errors and not operation.__name__.startswith(("zero", "empty", "fill")):
                raise RuntimeError(errors.pop())
            return operation(*args, **kwargs or {})

    errors, memory = [], torch.empty(8)
    card = driver(cudaHostRegister=lambda *_: errors.append("CUDA error: out of memory") or 2)
    card.device = torch.device("cpu")
    with Launches(), pytest.warns(UserWarning, match="would not pin"):
        assert not card.pin(memory) and not errors


def test_a_file_is_known_where_stat_and_fstat_disagree(tmp_path, monkeypatch):
    (path := tmp_path / "model.gguf").write_bytes(bytes(64))
    stat = os.stat
    monkeypatch.setattr(os, "stat", lambda *args, **kwargs: os.stat_result((*stat(*args, **kwargs)[:9], 0)))
    (file := File.at(path)).read(0, 8)
    assert file.extent(0).is_current() and file.extent(0).open()
