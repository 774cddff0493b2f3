"""The modules that stand in for `nn.Linear`, `nn.Embedding` and parts that were not loaded."""

from .absent import Absent, MissingPartError, hollow_out
from .base import PackedWeight
from .embedding import GGUFEmbedding
from .fp8 import FP8Linear
from .gguf import GGUFLinear
from .linear import Activations, LowRank, QuantizedLinear

__all__ = [
    "Absent",
    "Activations",
    "FP8Linear",
    "GGUFEmbedding",
    "GGUFLinear",
    "LowRank",
    "MissingPartError",
    "PackedWeight",
    "QuantizedLinear",
    "hollow_out",
]
