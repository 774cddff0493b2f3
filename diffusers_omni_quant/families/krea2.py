"""Krea 2. diffusers' converter knows its names."""

from .family import Family

FAMILY = Family(
    name="Krea 2",
    models=("Krea2Transformer2DModel",),
    surplus=("^last.up", "^last.down"),  # Some repackaged files have these two matrices, which the model never reads.
)
