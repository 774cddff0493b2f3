"""`calibrate` and `compare` on a card that the pipeline does not fit."""

from types import SimpleNamespace

import pytest
import torch

from diffusers_omni_quant import calibrate, compare, fit, miniature
from diffusers_omni_quant.hosts.models import models_of
from diffusers_omni_quant.layers import packed_layers
from tests.comparison.support import QUICK
from tests.compatibility.subjects import draw
from tests.support.shallow import OUT_LAYERS

from .support import load, streamed, tight

pytestmark = pytest.mark.filterwarnings("ignore:vae does not fit")


def calibrated_bytes(pipeline):
    calibrate(pipeline, miniature.PROMPTS[0], quant_type="Q4_K", **QUICK, **OUT_LAYERS)
    return [layer.qweight.cpu().numpy().tobytes() for layer in packed_layers(pipeline.transformer).values()]


def test_calibration_streams_and_gives_the_resident_bytes(card, monkeypatch):
    monkeypatch.setattr("diffusers_omni_quant.calibration.model.Calibration.least_workspace", 2**20)
    expected, pipeline = calibrated_bytes(load(None)), load(None)
    limit = 2 * tight(pipeline)[0]
    card.free, card.peak = limit + card.allocated(), 0
    assert calibrated_bytes(pipeline) == expected
    assert card.peak <= card.free


def test_calibration_keeps_host_memory_for_its_results_and_moments(monkeypatch):
    free, allowed, pipeline = 2**30, [], load(None)
    weights = sum(tensor.nbytes for model in models_of(pipeline).values() for tensor in model.state_dict().values())
    monkeypatch.setattr("diffusers_omni_quant.placement.system.PROCESS_MARGIN", 0)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=free))
    monkeypatch.setattr(
        "diffusers_omni_quant.calibration.pipeline.fit", lambda *call: allowed.append(fit(*call) and call[1])
    )
    results = sum(map(len, calibrated_bytes(pipeline)))
    moments = sum(4 * layer.in_features**2 for layer in packed_layers(pipeline.transformer).values())
    assert allowed[0]["cpu"] == pytest.approx(free + weights - results - moments, abs=2**14)


def test_a_card_with_no_room_for_the_moments_says_so(device):
    fit(pipeline := load(None), tight(pipeline))
    with pytest.warns(UserWarning, match="Rounding on the CPU"):
        assert calibrated_bytes(pipeline)
    assert streamed(pipeline) and draw(pipeline).isfinite().all()


def test_a_placed_pipeline_is_placed_again_after_a_comparison():
    fit(pipeline := load(None), tight(pipeline))
    expected, before = draw(pipeline), streamed(pipeline)
    (run,) = compare(pipeline, "int8", miniature.PROMPTS[0], local_files_only=True, **QUICK, **OUT_LAYERS).to_dict()[
        "runs"
    ]
    assert 28 < run["scores"][0]["psnr"] < 100
    assert torch.equal(draw(pipeline), expected) and streamed(pipeline) == before
