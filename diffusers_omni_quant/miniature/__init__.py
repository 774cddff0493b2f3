"""A 6 MB `Flux2Pipeline` that draws coloured shapes, for trying the library with no download.

It has FLUX.2's classes and none of its weights; `examples/benchmarks/train_miniature.py` makes it.
"""

from pathlib import Path
from typing import Any

__all__ = ["PATH", "PROMPTS", "SETTINGS"]

PATH = Path(__file__).parent
PROMPTS = ("a red circle on blue", "a yellow triangle on red", "a white cross on green")
SETTINGS: dict[str, Any] = {"height": 64, "width": 64, "num_inference_steps": 4}
