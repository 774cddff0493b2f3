"""For a CPU: the same values sooner, where the tests would spend most of their time."""

import functools
import hashlib
import re

import torch
from torch.nn import functional

from diffusers_omni_quant.common import cpu_memory
from diffusers_omni_quant.formats import Payload
from diffusers_omni_quant.formats.eight_bit import EightBit
from diffusers_omni_quant.formats.ggml_blocks import Blocks

_NARROW = (torch.bfloat16, torch.float16)
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _in_float32(function):
    """As a GPU computes it: summed in float32, and rounded once."""

    @functools.wraps(function)
    def widened(*args, **kwargs):
        if torch.compiler.is_compiling() or len(args) < 2 or args[0].dtype not in _NARROW:
            return function(*args, **kwargs)
        dtype, tensors = args[0].dtype, [each for each in args if isinstance(each, torch.Tensor)]
        is_plain = all(type(each) in _PLAIN and each.is_cpu and each.dtype == dtype for each in tensors)
        if kwargs or not is_plain or torch.is_autocast_enabled("cpu"):
            return function(*args, **kwargs)
        return function(*(each.float() if isinstance(each, torch.Tensor) else each for each in args)).to(dtype)

    return widened


def speed_up_narrow_floats():
    """Most CPUs have no 16-bit arithmetic, and torch's stand-in for it is slow."""
    for name in ("linear", "conv2d", "conv3d"):
        setattr(functional, name, _in_float32(getattr(functional, name)))


def _remembered(encode):
    known = {}

    def remembered(format, rows):
        if type(rows) is not torch.Tensor or not rows.is_cpu:
            return encode(format, rows)
        values = rows.float().contiguous().numpy()
        key = format.name, values.shape, hashlib.sha1(values, usedforsecurity=False).digest()
        if key not in known:
            known[key] = encode(format, rows)
        return Payload(*(None if each is None else each.clone() for each in known[key]))

    return remembered


def speed_up_loads():
    """Hundreds of loads make the same few models into the same formats. Their memory is measured in other processes."""
    for kind in (Blocks, EightBit):
        kind.encode = _remembered(kind.encode)
    cpu_memory._MALLOC_TRIM = None
    re._MAXCACHE = 2**13  # transformers compiles a pattern for each tensor that it loads.
