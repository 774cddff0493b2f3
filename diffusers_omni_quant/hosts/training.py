"""Tells placement which weights torch's optimizers and data-parallel wrapper take, before they look where those are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import placement
from .wrapping import wrap

_IGNORED = "_ddp_params_and_buffers_to_ignore"


def _announce(optimizer: torch.optim.Optimizer) -> None:
    placement.train((each for group in optimizer.param_groups for each in group["params"]), optimizer)


def _add_param_group(original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    placement.train(optimizer.param_groups[-1]["params"], optimizer)


def _load_state_dict(original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    """The state goes to where the weights are, and the optimizer may be older than their placement."""
    _announce(optimizer)
    original(optimizer, *args, **kwargs)


def _data_parallel(original: Callable[..., None], wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """It would refuse frozen weights that are off the GPU, and overwrite them with the first process's."""
    placement.train(module.parameters(), wrapper)
    if frozen := placement.frozen_names(module):
        vars(module)[_IGNORED] = list({*getattr(module, _IGNORED, ()), *frozen})
    original(wrapper, module, *args, **kwargs)


def install() -> None:
    wrap(torch.optim.Optimizer, "add_param_group", _add_param_group)
    wrap(torch.optim.Optimizer, "load_state_dict", _load_state_dict)
    wrap(nn.parallel.DistributedDataParallel, "__init__", _data_parallel)
