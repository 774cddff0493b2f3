"""Checks a value that a user typed against what a pipeline's call declares for it."""

from __future__ import annotations

import inspect
import math
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ..common.errors import InputError
from ..common.strict_json import parse_json

_PLAIN = (str, bool, int, float, list, dict, types.NoneType)
_WORDS = {str: "text", bool: "true or false", int: "a whole number", float: "a number", dict: "a JSON object"}


def check_text(text: str, what: str) -> None:
    """Python hands on the bytes of a command line that are not UTF-8, and tokenizers fail on them."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{what} is not UTF-8 text, from character {error.start + 1} on. Set the terminal or the script to UTF-8."
        ) from None


def check_argument(parameter: inspect.Parameter, value: Any) -> None:
    """Only what JSON can hold is judged: anything else comes from a program."""
    name, default, declared = parameter.name, parameter.default, parameter.annotation
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str):
            check_text(item, name)
        if isinstance(item, float) and not math.isfinite(item):
            raise InputError(f"{name} takes finite numbers, not {item}.")
    kinds = [] if declared is parameter.empty else _alternatives(declared)
    if type(default) in _PLAIN and not any(_fits(default, kind) for kind in kinds):  # As in `size: int = None`.
        kinds.append(Any if default is None and not kinds else type(default))
    if int in kinds and name.endswith(("scale", "rate", "strength", "fps")):  # Some pipelines declare these loosely.
        kinds.append(float)
    if not kinds or any(_fits(value, kind) for kind in kinds):
        return
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        parse_json(value, f"the value of {name}")
    wanted = " or ".join(dict.fromkeys(_words(kind) for kind in kinds if kind is not types.NoneType))
    hint = " To give that as text, put it in JSON's double quotes." if str in kinds else ""
    raise InputError(f"{name} takes {wanted}, not {value!r:.60}.{hint}")


def _alternatives(kind: Any) -> list[Any]:
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return list(typing.get_args(kind)) if is_union else [kind]


def _is_list(origin: Any) -> bool:
    return origin in (list, tuple, Sequence)


def _fits(value: Any, kind: Any) -> bool:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is Literal:
        return value in arguments
    if type(value) not in _PLAIN or kind is Any or not isinstance(origin, type):
        return True
    if _is_list(origin):
        items = [each for item in arguments if item is not ... for each in _alternatives(item)] or [Any]
        return isinstance(value, list) and all(any(_fits(each, item) for item in items) for each in value)
    if origin in (int, float):
        return type(value) in (int, origin)
    return isinstance(value, origin)


def _words(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if _is_list(origin):
        return f"a JSON list (each item {_words(_alternatives(arguments[0])[0])})" if arguments else "a JSON list"
    return _WORDS.get(dict if origin is Mapping else origin) or f"a Python {getattr(origin, '__name__', origin)}"
