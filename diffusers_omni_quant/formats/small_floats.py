"""Floating-point codes: E5M2, and the formats that scale each group of columns."""

from ..kernels.unpack import Packing
from .grouped import Grouped


class InputScaled(Grouped):
    scales_input = True


FORMATS = (
    Grouped("FP8_E5M2", Packing(8, "e5m2", group=1), 1),
    Grouped("FP8_BLOCKS", Packing(8, "e4m3", "f32", 128), 128),
    Grouped("MXFP8", Packing(8, "e4m3", "e8m0", 32), 32),
    Grouped("NVFP4_SCALED", Packing(4, "e2m1", "e4m3", 16), 16),  # GGML's NVFP4 has no scale for the whole tensor.
    InputScaled("NVFP4_AWQ", Packing(4, "e2m1", "e4m3", 16), 16),
)
