"""Helpers and fixtures for the tests that draw with the miniature."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from torch import nn

from diffusers_omni_quant import miniature

# Without 500 tokens of padding the miniature draws the same shapes in half the time.
QUICK = {**miniature.SETTINGS, "max_sequence_length": 16}
RED, BLUE = (220, 40, 40), (40, 90, 220)


def is_near(colour, expected):
    return max(abs(a - b) for a, b in zip(colour, expected, strict=True)) < 30


def is_red_on_blue(image):
    return is_near(image.getpixel((32, 32)), RED) and is_near(image.getpixel((4, 4)), BLUE)


def write_lora(path, layer="transformer.transformer_blocks.0.attn.to_v"):
    generator = torch.Generator().manual_seed(0)
    down, up = (0.2 * torch.randn(shape, generator=generator) for shape in ((4, 256), (256, 4)))
    save_file({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}, path)
    return path


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """No downloads, and no LPIPS backbone from the machine's own cache."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch-home"))


@pytest.fixture
def random_backbone(offline):
    """An untrained AlexNet's layers, whose weights are put where the trained one's would be cached."""

    def conv(*arguments, **keywords):
        return nn.Conv2d(*arguments, **keywords), nn.ReLU()

    features = nn.Sequential(
        *conv(3, 64, 11, stride=4, padding=2),
        nn.MaxPool2d(3, 2),
        *conv(64, 192, 5, padding=2),
        nn.MaxPool2d(3, 2),
        *conv(192, 384, 3, padding=1),
        *conv(384, 256, 3, padding=1),
        *conv(256, 256, 3, padding=1),
    )
    cached_backbone().parent.mkdir(parents=True)
    torch.save(features.state_dict(prefix="features."), cached_backbone())
    return features


def cached_backbone():
    return Path(torch.hub.get_dir(), "checkpoints", "alexnet-owt-7be5be79.pth")
