"""Which block type a tensor gets: the mixes behind names such as Q4_K_M, and what to do with awkward widths."""

from __future__ import annotations

from typing import NamedTuple

import gguf

from .encoding import ENCODABLE
from .formats import format_named


class Recipe(NamedTuple):
    """A block type for each role that a weight can have."""

    other: str
    value: str  # An attention layer's separate value projection.
    qkv: str  # A fused query, key and value projection.
    down: str  # A feed-forward layer's output projection.


# The mixes of city96's ComfyUI-GGUF converter, less its extra bits for the first few value projections.
RECIPES = {
    "Q3_K_S": Recipe("Q3_K", value="Q3_K", qkv="Q3_K", down="Q3_K"),
    "Q3_K_M": Recipe("Q3_K", value="Q4_K", qkv="Q4_K", down="Q4_K"),
    "Q3_K_L": Recipe("Q3_K", value="Q5_K", qkv="Q4_K", down="Q5_K"),
    "Q4_K_S": Recipe("Q4_K", value="Q4_K", qkv="Q4_K", down="Q5_K"),
    "Q4_K_M": Recipe("Q4_K", value="Q6_K", qkv="Q5_K", down="Q6_K"),
    "Q5_K_S": Recipe("Q5_K", value="Q5_K", qkv="Q5_K", down="Q5_K"),
    "Q5_K_M": Recipe("Q5_K", value="Q6_K", qkv="Q6_K", down="Q6_K"),
}

# llama.cpp's choices: blocks of 32 that are at least as precise.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


def type_for(quant_type: str, role: str) -> str:
    """The block type of a weight in that role. The name of a block type means that type in every role."""
    if role not in Recipe._fields:
        raise ValueError(f"Unknown role {role!r}. Choose from {', '.join(Recipe._fields)}.")
    if quant_type in RECIPES:
        return getattr(RECIPES[quant_type], role)
    if quant_type not in ENCODABLE:
        raise ValueError(f"Cannot quantize to {quant_type!r}. Choose from {', '.join([*ENCODABLE, *RECIPES])}.")
    return quant_type


def fitting_type(ggml_type: str, columns: int) -> str | None:
    """`ggml_type` if its blocks divide the rows, else its fallback if that does, else None: keep the floats."""
    candidates = (ggml_type, _FALLBACKS.get(ggml_type, ggml_type))
    return next((name for name in candidates if columns % format_named(name).block_size == 0), None)


def file_type(quant_type: str) -> int:
    """The value of `general.file_type`. It has none for plain Q3_K, Q4_K or Q5_K, whose small mixes are nearest."""
    known = gguf.LlamaFileType.__members__
    for name in (f"MOSTLY_{quant_type}", f"MOSTLY_{quant_type}_S", f"ALL_{quant_type}"):
        if name in known:
            return int(known[name])
    raise ValueError(f"GGUF has no file type for {quant_type!r}.")
