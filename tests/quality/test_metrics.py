import socket
import sys
from types import SimpleNamespace
from urllib.error import URLError

import pytest
import torch
from huggingface_hub import constants
from PIL import Image

from diffusers_omni_quant.quality.metrics import Metrics


def flat(grey, embedding=(3.0, 4.0)):
    return SimpleNamespace(images=[Image.new("RGB", (64, 64), (grey,) * 3)], embeddings=[torch.tensor(embedding)])


def test_scores_equal_their_definitions():
    (score,) = Metrics().score(flat(151, embedding=(3.0, 4.5)), flat(100))
    assert score.psnr == pytest.approx(13.979, abs=1e-3)  # 20 log10(255 / 51)
    assert score.ssim == pytest.approx(2 * 151 * 100 / (151**2 + 100**2), abs=2e-3)  # Only the luminance term.
    assert score.embedding_error == pytest.approx(0.1)


def test_identical_pictures_and_broken_embeddings_stay_within_json():
    (score,) = Metrics().score(flat(100, embedding=(torch.nan, 4.0)), flat(100))
    assert (score.psnr, score.embedding_error) == (100, None)


def test_lpips_grows_with_the_difference(random_backbone):
    metrics = Metrics()
    same, near, far = (metrics.score(flat(grey), flat(100))[0].lpips for grey in (100, 110, 250))
    assert 0 == same < near < far


def test_missing_torchmetrics_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchmetrics.functional.image", None)
    with pytest.raises(ModuleNotFoundError, match="`quality` extra"):
        Metrics()


def test_missing_torchvision_leaves_the_other_metrics(monkeypatch):
    Metrics()  # Let torchmetrics see the real environment when it is first imported.
    monkeypatch.setitem(sys.modules, "torchvision.models", None)
    metrics = Metrics()
    assert "pip install torchvision" in metrics.lpips_obstacle
    assert metrics.score(flat(100), flat(100))[0].lpips is None


@pytest.mark.parametrize(
    ("hub_offline", "local_files_only", "cause", "timeouts"),
    [(True, False, "offline", []), (False, True, "offline", []), (False, False, "no route", [10])],
)
def test_an_absent_backbone_says_where_to_put_it(monkeypatch, hub_offline, local_files_only, cause, timeouts):
    seen = []

    def download(**_):
        seen.append(socket.getdefaulttimeout())
        raise URLError("no route")

    Metrics()
    weights = SimpleNamespace(DEFAULT=SimpleNamespace(url="models/alexnet.pth", get_state_dict=download))
    monkeypatch.setitem(sys.modules, "torchvision.models", SimpleNamespace(AlexNet_Weights=weights))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", hub_offline)
    obstacle = Metrics(local_files_only).lpips_obstacle
    assert cause in obstacle and "torch-home" in obstacle
    assert seen == timeouts and socket.getdefaulttimeout() is None
