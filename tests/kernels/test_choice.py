""" "auto" takes the 8-bit product that the GPU runs at full rate."""

from types import SimpleNamespace

import pytest
import torch

from diffusers_omni_quant import miniature
from diffusers_omni_quant.placement import Limits
from diffusers_omni_quant.reporting.preview import foresee_pipeline


@pytest.mark.parametrize(("capability", "format"), [((10, 0), "INT8"), ((10, 3), "FP8")])
def test_auto_prefers_fp8_where_int8_is_slow(monkeypatch, capability, format):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    limits = Limits(SimpleNamespace(device=torch.device("cuda", 0)), 2**34, 2**34)
    plan = foresee_pipeline(miniature.PATH, "auto", torch.float32, limits=limits).report
    assert {layer.format for layer in plan.components["transformer"].layers} & {"INT8", "FP8"} == {format}
