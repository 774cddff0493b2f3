"""Keep the BF16 run in one safetensors file, since it is the slowest run and may need a larger machine."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ..common.errors import InputError
from ..common.staging import staged_file
from .runs import Run

METADATA_KEY = "omni_quant_baseline"


def save_baseline(path: Path, run: Run, inputs: dict[str, Any], weights: list[str]) -> None:
    tensors = {f"image.{i}": torch.from_numpy(np.array(frames)).squeeze(0) for i, frames in enumerate(run.frames)}
    tensors |= {f"embedding.{i}": embedding for i, embedding in enumerate(run.embeddings)}
    with staged_file(path, overwrite=False) as new:
        save_file(
            tensors, new, {METADATA_KEY: json.dumps({"inputs": inputs, "weights": weights, "costs": run.costs()})}
        )


def _frames(pixels: torch.Tensor) -> list[Image.Image]:
    return [Image.fromarray(frame.numpy()) for frame in pixels.reshape(-1, *pixels.shape[-3:])]


def load_baseline(path: Path, inputs: dict[str, Any], weights: list[str]) -> Run:
    """The saved run, provided that it was made from the same `inputs`, with `weights` of the same identities."""
    try:
        with safe_open(path, "pt") as file:
            saved = json.loads((file.metadata() or {})[METADATA_KEY])
            names, numbers = set(file.keys()), range(len(saved["inputs"]["prompts"]))
            run = Run(
                **saved["costs"],
                frames=[_frames(file.get_tensor(f"image.{i}")) for i in numbers],
                embeddings=[file.get_tensor(f"embedding.{i}").clone() for i in numbers if "embedding.0" in names],
            )
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a baseline saved by `compare`; name a new file.") from error
    for key, value in inputs.items():
        if (before := saved["inputs"].get(key)) != value:
            raise InputError(f"The baseline {path} was made with {key} {before!r}, not {value!r}; name a new file.")
    if saved.get("weights") != weights:
        cause = "was made before the model or a LoRA changed" if "weights" in saved else "does not record its weights"
        raise InputError(f"The baseline {path} {cause}; delete it, or name a new file.")
    return run
