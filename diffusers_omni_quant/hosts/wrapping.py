"""The one way in which this package puts a wrapper around another library's method."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..common.private import private


def wrap(owner: Any, name: str, wrapper: Callable[..., Any], feature: str = "") -> None:
    """Replace a method with `wrapper(original, self_or_class, ...)`.

    A method may have several wrappers, the latest outermost. Those of a second import replace the first one's.
    """
    if owner is None or private(owner, name, feature or f"its support for {name}") is None:
        return
    member = inspect.getattr_static(owner, name)
    function: Any = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    is_wrapped = vars(function).get("wrapped_by") is function
    original, wrappers = (function.original, function.wrappers) if is_wrapped else (function, {})
    wrappers = wrappers | {(wrapper.__module__, wrapper.__qualname__): wrapper}
    method = functools.reduce(_around, wrappers.values(), original)
    # Someone else's `functools.wraps` copies these attributes, so the mark is the function itself.
    method.__dict__.update(original=original, wrappers=wrappers, wrapped_by=method)
    setattr(owner, name, type(member)(method) if isinstance(member, classmethod | staticmethod | property) else method)


def _around(inner: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(inner)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(inner, *args, **kwargs)

    return method
