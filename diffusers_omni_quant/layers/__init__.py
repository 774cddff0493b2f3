"""The modules that stand in for `nn.Linear`, `nn.Embedding` and parts that were not loaded."""

from .absent import Absent, MissingPartError, hollow_out
from .base import PackedWeight, packed_layers
from .embedding import QuantizedEmbedding
from .linear import LowRank, QuantizedLinear

__all__ = [
    "Absent",
    "LowRank",
    "MissingPartError",
    "PackedWeight",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "hollow_out",
    "packed_layers",
]
