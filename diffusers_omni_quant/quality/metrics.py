"""How far a run's pictures and prompt embeddings are from the baseline's."""

from __future__ import annotations

import math
import socket
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import is_offline_mode
from PIL.Image import Image

from .runs import Run

IDENTICAL_PSNR = 100.0  # JSON has no infinity.
SMALLEST_SIDE = 32  # AlexNet's pooling leaves nothing of a smaller picture.
DOWNLOAD_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Score:
    lpips: float | None
    psnr: float
    ssim: float
    embedding_error: float | None


def _backbone_obstacle(local_files_only: bool) -> str | None:
    """Have AlexNet's weights in torch's cache, or say why they cannot be had."""
    try:
        from torchvision.models import AlexNet_Weights
    except ModuleNotFoundError:
        return "it needs torchvision (pip install torchvision)"
    except (ImportError, RuntimeError) as error:  # A build for another version of torch.
        return f"torchvision cannot be imported ({error})"

    url = AlexNet_Weights.DEFAULT.url
    cached = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if cached.exists():
        return None
    remedy = f"save {url} as {cached}"
    if local_files_only or is_offline_mode():
        return f"AlexNet's weights are not cached and this run is offline; {remedy}"
    # torch sets no timeout, so a firewall that drops packets would stall the comparison for minutes.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_SECONDS)
    try:
        AlexNet_Weights.DEFAULT.get_state_dict(check_hash=True)
    except (OSError, RuntimeError) as error:
        return f"AlexNet's weights could not be downloaded ({error}); {remedy}"
    finally:
        socket.setdefaulttimeout(timeout)
    return None


def _as_batch(image: Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 255


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float | None:
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    return error if math.isfinite(error) else None


class Metrics:
    """torchmetrics' measures, on the CPU so that they never count towards a pipeline's peak memory."""

    def __init__(self, local_files_only: bool = False) -> None:
        try:
            from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure
            from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "Comparing pictures needs the `quality` extra: pip install torchmetrics"
            ) from error
        self._psnr, self._ssim = peak_signal_noise_ratio, structural_similarity_index_measure
        self.lpips_obstacle = _backbone_obstacle(local_files_only)
        self._lpips = None if self.lpips_obstacle else LearnedPerceptualImagePatchSimilarity("alex", normalize=True)

    @torch.no_grad()
    def score(self, run: Run, baseline: Run) -> list[Score]:
        scores = []
        for i, pair in enumerate(zip(run.images, baseline.images, strict=True)):
            actual, expected = map(_as_batch, pair)
            scores.append(
                Score(
                    lpips=None if self._lpips is None else float(self._lpips(actual, expected)),
                    psnr=min(float(self._psnr(actual, expected, data_range=1.0)), IDENTICAL_PSNR),
                    ssim=float(self._ssim(actual, expected, data_range=1.0)),  # type: ignore[arg-type]
                    embedding_error=(
                        _relative_error(run.embeddings[i], baseline.embeddings[i]) if baseline.embeddings else None
                    ),
                )
            )
        return scores
