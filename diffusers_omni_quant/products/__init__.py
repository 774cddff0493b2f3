"""How layers multiply, one file per product. Layers and plans name a product by its key in `PRODUCTS`."""

from .dense import Dense
from .fp8 import FP8
from .int8 import INT8
from .product import Activations, Product

__all__ = ["DENSE", "PRODUCTS", "Activations", "Product"]

PRODUCTS: dict[str, Product] = {each.name: each for each in (Dense(), FP8(), INT8())}
DENSE = Dense.name
