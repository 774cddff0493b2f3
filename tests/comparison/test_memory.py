import pytest
import torch
from torch import nn

from diffusers_omni_quant import miniature
from diffusers_omni_quant.comparison import compare
from diffusers_omni_quant.comparison.memory import stage_peaks
from tests.comparison.support import QUICK


class Allocator:
    """CUDA's counters, for a machine without them."""

    held = peak = 0

    def hold(self, count):
        self.held, self.peak = count, max(self.peak, count)

    def reset(self):
        self.peak = self.held

    def stats(self):
        return {"allocated_bytes": {"all": {"peak": self.peak}}, "reserved_bytes": {"all": {"peak": 2 * self.peak}}}


class Offloaded(nn.Module):
    """Takes the previous component's place when called, then needs room for activations."""

    def __init__(self, allocator, weights):
        super().__init__()
        self.allocator, self.weights, self.layer = allocator, weights, nn.Identity()
        self.layer.forward = lambda activations: (allocator.hold(weights + activations), allocator.hold(weights))

    def forward(self, activations):
        self.allocator.hold(self.weights)
        self.layer(activations)


def test_a_stage_is_charged_for_neither_of_its_neighbours(monkeypatch):
    allocator = Allocator()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", allocator.reset)
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", allocator.stats)
    parts = {name: Offloaded(allocator, size) for name, size in {"encoder": 400, "transformer": 600, "vae": 10}.items()}

    with stage_peaks(parts) as peaks:
        for activations in (7, 3):
            for part in parts.values():
                part(activations)
    parts["vae"](1000)

    assert {name: peak["allocated"] for name, peak in peaks.items()} == {"encoder": 407, "transformer": 607, "vae": 17}
    assert peaks["vae"]["reserved"] == 34


@pytest.mark.gpu
@pytest.mark.parametrize("offload", ["model", "sequential"])
def test_peaks_on_a_gpu_show_what_offloading_saves(offload):
    def measure(**keywords):
        return compare(miniature.PATH, "fp8", miniature.PROMPTS[0], **QUICK, **keywords).to_dict()

    resident, offloaded = measure(), measure(baseline_offload=offload)
    peaks = resident["baseline"]["peak_bytes"]
    assert list(peaks) == ["text_encoder", "transformer", "vae"]
    for peak in peaks.values():
        assert peak["reserved"] >= peak["allocated"] >= sum(resident["baseline"]["weight_bytes"].values())
    assert offloaded["baseline"]["peak_bytes"]["vae"]["allocated"] < peaks["vae"]["allocated"]
    assert offloaded["runs"][0]["scores"][0]["psnr"] == pytest.approx(resident["runs"][0]["scores"][0]["psnr"], abs=1)
