import functools
import gc
import os
from unittest import mock

import pytest
import torch
from diffusers.hooks.group_offloading import ModuleGroup
from hypothesis import settings

from diffusers_omni_quant.kernels import runtime
from tests.support.shortcuts import speed_up_loads, speed_up_narrow_floats
from tests.support.triton_tools import INTERPRETED, correct_interpreter_rounding, speed_up_interpreter_flips

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

if INTERPRETED:
    correct_interpreter_rounding()
    speed_up_interpreter_flips()
if not torch.cuda.is_available():
    speed_up_narrow_floats()
    speed_up_loads()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # For the processes that tests start.


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Each full collection would walk all that torch, the libraries and earlier tests' fixtures have made."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        if item.get_closest_marker("kernel") and not INTERPRETED:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU or TRITON_INTERPRET=1"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_kernel_falls_back():
    """Or a test would pass on the reference. One that makes a kernel fail patches `runtime._failures`."""
    yield
    failures = list(runtime._failures.values())
    runtime._failures.clear()
    assert not failures


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path_factory, request):
    """Quantized weights are never cached in the user's home, or from one test for the next."""
    folder = tmp_path_factory.getbasetemp() / "assets" / str(abs(hash(request.node.nodeid)))
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(folder))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(folder))


@pytest.fixture
def device():
    """The GPU where there is one, so that the same tests cover both machines."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint("flux2")` gives a small model's class and a folder with its BF16 weights. Do not write to it."""
    from tests.support.models import build

    @functools.cache
    def save(name, **changes):
        model, folder = build(name, **changes), tmp_path_factory.mktemp(name)
        torch.nn.Module.to(model, torch.bfloat16).save_pretrained(folder)
        return type(model), folder

    return save


@pytest.fixture
def offloading(monkeypatch):
    """diffusers 0.40 asks for an accelerator, even to offload from CPU to CPU."""
    if not torch.cuda.is_available():
        with_accelerator = mock.patch("torch.accelerator.current_accelerator", lambda: torch.device("cpu"))
        monkeypatch.setattr(ModuleGroup, "__init__", with_accelerator(ModuleGroup.__init__))


@pytest.fixture
def fast_paths(monkeypatch):
    """Without a GPU, run fused blocks and 8-bit products all the same, on the kernels' torch references."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("diffusers_omni_quant.fusion.guard.device_obstacle", lambda device: None)
        monkeypatch.setattr("diffusers_omni_quant.fusion.vae.kernel_obstacle", lambda device: None)
        monkeypatch.setattr("diffusers_omni_quant.fusion.attention.kernel_obstacle", lambda device: None)
        monkeypatch.setattr("diffusers_omni_quant.kernels.fp8_gemm.fp8_obstacle", lambda device: None)
        monkeypatch.setattr("diffusers_omni_quant.kernels.int8_gemm.int8_obstacle", lambda device: None)
