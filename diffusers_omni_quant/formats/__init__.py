"""How weights are stored, one file per format. Layers, plans and files name a format by its key in `FORMATS`."""

from . import fp8, ggml_blocks, int8, narrow_int8, small_floats
from .format import Format, Payload

__all__ = ["FORMATS", "Format", "Payload"]

FORMATS: dict[str, Format] = {
    each.name: each for module in (fp8, int8, ggml_blocks, narrow_int8, small_floats) for each in module.FORMATS
}
