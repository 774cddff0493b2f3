"""Most CPUs have no 16-bit arithmetic, and torch's stand-in for it would take a third of the tests' time."""

import functools

import torch
from torch.nn import functional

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
    for name in ("linear", "conv2d", "conv3d"):
        setattr(functional, name, _in_float32(getattr(functional, name)))
