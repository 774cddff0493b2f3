"""Checkpoint files as lazy tensors, under the names and shapes that a model expects."""
