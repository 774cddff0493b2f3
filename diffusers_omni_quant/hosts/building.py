"""Lets a pipeline build and plan all its models before it reads a weight, and the libraries fill those same models."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from ..loading.load import Load
from ..loading.opening import Weights
from ..loading.warming import Warming
from ..placement import Landing


@dataclass(frozen=True)
class Request:
    """What a wrapped `from_pretrained` knows and the library will not pass on to the quantizer that it builds."""

    load: Load | None = None
    """The model, if a pipeline has built and planned it already."""
    weights: Weights | None = None
    pipeline: str = ""
    watch: Callable[[Any, Iterable[str]], Landing] | None = None
    """For a model that is placed as it loads. It takes the model and the keys of its state dict."""
    warming: Warming | None = None
    """Of all the pipeline's models."""
    state_dict: dict[str, Any] = field(default_factory=dict)


_request: ContextVar[Request | None] = ContextVar("request", default=None)


def current_request() -> Request:
    return _request.get() or Request()


@contextlib.contextmanager
def requesting(**details: Any) -> Iterator[None]:
    outer = current_request()
    inherited: dict[str, Any] = {"pipeline": outer.pipeline, "watch": outer.watch, "warming": outer.warming}
    token = _request.set(Request(**inherited | details))
    try:
        yield
    finally:
        _request.reset(token)


def class_to_call(model_class: type, load: Load | None) -> type:
    """The libraries make a model by calling its class. If it is built already, they get a class that hands it over."""
    if load is None:
        return model_class
    built = [load.blueprint.model]  # Taken out on use: a class lives on until the cycle collector runs.
    members = {"__new__": lambda *args, **kwargs: built.pop(), "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), members)


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype | None) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype or before)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
