"""The one way in which this package puts a wrapper around another library's method."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..private import private


def wrap(owner: Any, name: str, wrapper: Callable[..., Any], feature: str = "") -> None:
    """Replace a method with `wrapper(original, self_or_class, ...)`. A second import replaces the first one's."""
    if owner is None or private(owner, name, feature or f"its support for {name}") is None:
        return
    member = inspect.getattr_static(owner, name)
    function: Any = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    original = function.original if vars(function).get("wrapped_by") is function else function

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    # Someone else's `functools.wraps` copies these attributes, so the mark is the function itself.
    method.__dict__.update(original=original, wrapped_by=method)
    setattr(owner, name, type(member)(method) if isinstance(member, classmethod | property) else method)
