"""How layers multiply, one file per product. Layers and plans name a product by its key in `PRODUCTS`."""

from .dense import Dense
from .fp8 import FP8
from .int8 import INT8, is_int8_fast
from .low_rank import LowRank, add_low_rank, project_down
from .product import Activations, Product, Update

__all__ = [
    "DENSE",
    "EIGHT_BIT",
    "PRODUCTS",
    "Activations",
    "LowRank",
    "Product",
    "Update",
    "add_low_rank",
    "is_int8_fast",
    "project_down",
]

EIGHT_BIT = {each.name: each for each in (FP8(), INT8())}
DENSE = Dense.name
PRODUCTS: dict[str, Product] = {DENSE: Dense(), **EIGHT_BIT}
