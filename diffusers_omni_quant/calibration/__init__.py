"""Makes GGUF weights that are rounded, and if asked planned, from the model's own activations."""

from .pipeline import calibrate

__all__ = ["calibrate"]
