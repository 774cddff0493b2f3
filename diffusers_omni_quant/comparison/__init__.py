"""What a quantization setting costs and gains: the same prompts and seed under BF16 and under each setting."""

from .comparing import compare

__all__ = ["compare"]
