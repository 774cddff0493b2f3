import socket
import sys
from types import SimpleNamespace
from urllib.error import URLError

import pytest
import torch
from huggingface_hub import constants
from PIL import Image

from diffusers_omni_quant.comparison.lpips import Lpips, alexnet_weights
from diffusers_omni_quant.comparison.metrics import Metrics
from tests.comparison.support import cached_backbone


def flat(grey, embedding=(3.0, 4.0)):
    return SimpleNamespace(frames=[[Image.new("RGB", (64, 64), (grey,) * 3)]], embeddings=[torch.tensor(embedding)])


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


def test_lpips_is_torchmetrics_own(random_backbone, monkeypatch):
    from torchmetrics.functional.image import lpips

    monkeypatch.setattr(lpips, "_get_tv_model_features", lambda *_, **__: random_backbone)
    first, second = torch.rand(2, 1, 3, 70, 90)
    expected = lpips.learned_perceptual_image_patch_similarity(first, second, "alex", normalize=True)
    assert Lpips(alexnet_weights(True))(first, second) == pytest.approx(float(expected), rel=1e-3)


def test_a_video_gets_the_mean_over_its_frames():
    video, baseline = flat(100), flat(100)
    video.frames[0] += flat(151).frames[0]
    baseline.frames[0] *= 2
    assert Metrics().score(video, baseline)[0].psnr == pytest.approx((100 + 13.979) / 2, abs=1e-3)


def test_a_damaged_backbone_leaves_the_other_metrics(random_backbone):
    cached_backbone().write_text("<html>")
    metrics = Metrics()
    assert cached_backbone().name in metrics.lpips_obstacle
    assert metrics.score(flat(100), flat(100))[0].lpips is None


@pytest.mark.parametrize(
    ("hub_offline", "local_files_only", "cause", "timeouts"),
    [(True, False, "offline", []), (False, True, "offline", []), (False, False, "no route", [10])],
)
def test_an_absent_backbone_says_where_to_put_it(monkeypatch, hub_offline, local_files_only, cause, timeouts):
    seen = []

    def download(*_, **__):
        seen.append(socket.getdefaulttimeout())
        raise URLError("no route")

    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", hub_offline)
    obstacle = Metrics(local_files_only).lpips_obstacle
    assert cause in obstacle and "torch-home" in obstacle
    assert seen == timeouts and socket.getdefaulttimeout() is None
