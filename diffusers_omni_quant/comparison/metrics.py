"""How far a run's pictures and prompt embeddings are from the baseline's."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass

import numpy as np
import torch
from PIL.Image import Image

from .lpips import BackboneError, Lpips, alexnet_weights
from .runs import Run

IDENTICAL_PSNR = 100.0  # JSON has no infinity.
SMALLEST_SIDE = 32  # AlexNet's pooling leaves nothing of a smaller picture.


@dataclass(frozen=True)
class Score:
    lpips: float | None
    psnr: float
    ssim: float
    embedding_error: float | None


def _as_batch(image: Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 255


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float | None:
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    return error if math.isfinite(error) else None


class Metrics:
    """On the CPU, so that they never count towards a pipeline's peak memory."""

    def __init__(self, local_files_only: bool = False) -> None:
        try:
            from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "Comparing pictures needs the `quality` extra: pip install torchmetrics"
            ) from error
        self._psnr, self._ssim = peak_signal_noise_ratio, structural_similarity_index_measure
        self._lpips: Lpips | None = None
        self.lpips_obstacle: str | None = None
        try:
            self._lpips = Lpips(alexnet_weights(local_files_only))
        except BackboneError as error:
            self.lpips_obstacle = str(error)

    def _of_frame(self, *pair: Image) -> tuple[float, float, float]:
        actual, expected = map(_as_batch, pair)
        return (
            0.0 if self._lpips is None else self._lpips(actual, expected),
            min(float(self._psnr(actual, expected, data_range=1.0)), IDENTICAL_PSNR),
            float(self._ssim(actual, expected, data_range=1.0)),  # type: ignore[arg-type]
        )

    @torch.no_grad()
    def score(self, run: Run, baseline: Run) -> list[Score]:
        """A video's measures are the means over its frames."""
        scores = []
        for i, clips in enumerate(zip(run.frames, baseline.frames, strict=True)):
            by_frame = (self._of_frame(*pair) for pair in zip(*clips, strict=True))
            lpips, psnr, ssim = map(statistics.fmean, zip(*by_frame, strict=True))
            error = _relative_error(run.embeddings[i], baseline.embeddings[i]) if baseline.embeddings else None
            scores.append(Score(None if self._lpips is None else lpips, psnr, ssim, error))
        return scores
