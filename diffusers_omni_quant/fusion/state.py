"""All that decides which kernels a block launches, as a value to look its graph up by.

It is read afresh on each call, so nothing has to announce a change: a weight that has moved, another adapter or scale,
a hook or another attention backend each give another value.
"""

from __future__ import annotations

import functools
import operator
import types
import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from ..common.private import private

_BACKENDS = private("diffusers.models.attention_dispatch", "_AttentionBackendRegistry", "8-bit attention")
_PLAIN = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size))
_MAPPINGS = frozenset((dict, OrderedDict))
_TENSORS = frozenset((torch.Tensor, nn.Parameter))
_CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, type, functools.partial, weakref.ref)
# Most of a module's attributes are torch's hooks for other occasions, and reading them would take half of the time.
_IDLE = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules"}
_DEEPEST = 3  # Of objects within a module's attribute, such as a processor or a config.

State = tuple[Any, ...]


class OpaqueError(Exception):
    """Something may have changed in a way that cannot be seen."""


def call_of(arguments: Any) -> tuple[State, list[torch.Tensor]]:
    """The arguments but for their tensors' values, and those tensors."""
    found: list[Any] = []
    tensors: list[torch.Tensor] = []
    _add_arguments(arguments, found, tensors)
    return tuple(found), tensors


def _add_arguments(values: Any, found: list[Any], tensors: list[torch.Tensor]) -> None:
    for value in values:
        kind = type(value)
        if kind in _TENSORS:
            found += value.shape, value.stride(), value.dtype, value.device
            tensors.append(value)
        elif kind in _PLAIN:
            found += kind, value
        elif kind is slice:
            found.append(repr(value))
        elif kind is dict:
            found.append(tuple(value))
            _add_arguments(value.values(), found, tensors)
        elif kind is tuple or kind is list:
            found += kind, len(value)
            _add_arguments(value, found, tensors)
        else:
            raise OpaqueError(f"it is given a {kind.__name__}")


def state_of(block: nn.Module) -> State:
    backends = torch.backends.cuda
    found = [
        type(block),
        getattr(_BACKENDS, "_active_backend", None),
        backends.flash_sdp_enabled(),
        backends.mem_efficient_sdp_enabled(),
        backends.cudnn_sdp_enabled(),
        backends.math_sdp_enabled(),
        backends.matmul.fp32_precision,
    ]
    # The block's own hooks and wrappers run outside its graph.
    own = (value for name, value in vars(block).items() if name[0] != "_" and name != "forward")
    _add((*own, block._parameters, block._buffers, block._modules), found, 0)
    return tuple(found)


def _add(values: Any, found: list[Any], depth: int) -> None:
    """The commonest kinds come first, since small blocks wait for this."""
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            found.append(value)
        elif kind in _MAPPINGS:
            if value:
                found += value
                _add(value.values(), found, depth)
        elif kind in _TENSORS:
            version = -1 if value.requires_grad else value.is_inference() or value._version  # Optimizers write.
            found += value.data_ptr(), value.shape, value.dtype, version
        elif isinstance(value, (tuple, list, set)):
            found.append(len(value))
            if _PLAIN.issuperset(map(type, value)):
                found += value
            else:
                _add(value, found, depth)
        elif isinstance(value, nn.Module) and not depth:
            own = vars(value)
            found += kind, *own["_forward_hooks"], *own["_forward_pre_hooks"]
            _add(_reader(tuple(own))(own), found, 0)
        elif isinstance(value, torch.Tensor):
            raise OpaqueError(f"it holds a {kind.__name__}")
        elif depth < _DEEPEST and hasattr(value, "__dict__") and not isinstance(value, _CODE):
            found.append(kind)
            _add(vars(value).values(), found, depth + 1)
        else:
            found.append(repr(value) if kind is slice else id(value))


@functools.cache
def _reader(names: tuple[str, ...]) -> Any:
    return operator.itemgetter(*(name for name in names if name not in _IDLE))
