"""Tells whether a library's code is the code that a fused forward was written against."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

_COSMETIC = ("annotation", "returns", "decorator_list", "type_comment", "type_params", "kind", "ctx")
# Their decorators rename arguments, checkpoint gradients, or let an equivalent kernel be swapped in.
_NEUTRAL_WRAPPERS = ("transformers.utils.deprecation", "transformers.modeling_layers", "kernels.")


def _tokens(node: Any) -> Iterator[str]:
    """What the code does, without docstrings, annotations or layout. `ast.dump` differs between Pythons."""
    if isinstance(node, list):
        yield "["
        for item in node:
            yield from _tokens(item)
        yield "]"
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if name not in _COSMETIC:
                yield from _tokens(value)


@functools.cache
def _normalized(code: CodeType) -> str:
    return " ".join(_tokens(ast.parse(textwrap.dedent(inspect.getsource(code))).body))


def _unwrapped(function: Any) -> Any:
    """Stops at an unknown wrapper, which may change the result. `kernels` turns functions into modules."""
    function = getattr(type(function), "forward", function)
    if not function.__globals__["__name__"].startswith(_NEUTRAL_WRAPPERS):
        return function
    return _unwrapped(getattr(function, "__wrapped__", None) or inspect.getclosurevars(function).nonlocals["func"])


def fingerprint(block_class: type, functions: Sequence[str]) -> str | None:
    """Hash the named functions of the module that defines `block_class`. None if one has no source to read."""
    digest = hashlib.sha256()
    try:
        for path in functions:
            function: Any = functools.reduce(getattr, path.split("."), sys.modules[block_class.__module__])
            digest.update(_normalized(_unwrapped(function).__code__).encode())
    except (AttributeError, KeyError, OSError, SyntaxError):
        return None
    return digest.hexdigest()[:12]
