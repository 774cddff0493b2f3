"""LPIPS with AlexNet (Zhang et al., 2018), on torch alone.

torchmetrics' own needs torchvision, which pins one build of torch. Installing it can replace a user's torch, and a
build that does not match stops transformers from importing.
"""

from __future__ import annotations

import importlib.resources
import socket
from pathlib import Path

import torch
from huggingface_hub import is_offline_mode
from torch.nn import functional

ALEXNET_URL = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"
DOWNLOAD_TIMEOUT_SECONDS = 10
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CONVOLUTIONS = ((0, 4, 2), (3, 1, 2), (6, 1, 1), (8, 1, 1), (10, 1, 1))  # Number in the file, stride, padding.
_AFTER_POOLING = (3, 6)


class BackboneError(Exception):
    """Says why AlexNet's weights cannot be had."""


def alexnet_weights(local_files_only: bool) -> dict[str, torch.Tensor]:
    cached = Path(torch.hub.get_dir(), "checkpoints", ALEXNET_URL.rpartition("/")[2])
    remedy = f"save {ALEXNET_URL} as {cached}"
    if not cached.exists() and (local_files_only or is_offline_mode()):
        raise BackboneError(f"AlexNet's weights are not cached and this run is offline; {remedy}")
    # torch sets no timeout, so a firewall that drops packets would stall the comparison for minutes.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_SECONDS)
    try:
        return torch.hub.load_state_dict_from_url(ALEXNET_URL, map_location="cpu", check_hash=True, weights_only=True)
    except Exception as error:  # A damaged file raises whatever its bytes lead the unpickler to.
        raise BackboneError(f"AlexNet's weights could not be fetched or read ({error}); {remedy}") from error
    finally:
        socket.setdefaulttimeout(timeout)


class Lpips:
    def __init__(self, alexnet: dict[str, torch.Tensor]) -> None:
        self._alexnet = {name: tensor for name, tensor in alexnet.items() if name.startswith("features.")}
        with (importlib.resources.files("torchmetrics") / "functional/image/lpips_models/alex.pth").open("rb") as file:
            self._channel_weights = torch.load(file, map_location="cpu", weights_only=True)

    def __call__(self, first: torch.Tensor, second: torch.Tensor) -> float:
        """Each picture is [1, 3, height, width], from 0 to 1."""
        mean, deviation = (torch.tensor(each).view(3, 1, 1) for each in (_IMAGENET_MEAN, _IMAGENET_DEVIATION))
        x, distance = (torch.cat([first, second]) - mean) / deviation, 0.0
        for level, (number, stride, padding) in enumerate(_CONVOLUTIONS):
            x = functional.max_pool2d(x, 3, 2) if number in _AFTER_POOLING else x
            weight, bias = (self._alexnet[f"features.{number}.{name}"] for name in ("weight", "bias"))
            x = functional.conv2d(x, weight, bias, stride, padding).relu()
            gaps = functional.normalize(x, dim=1).diff(dim=0).square()
            distance += float(functional.conv2d(gaps, self._channel_weights[f"lin{level}.model.1.weight"]).mean())
        return distance
