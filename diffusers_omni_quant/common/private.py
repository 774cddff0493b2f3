"""Names that other libraries do not promise to keep. One that is gone costs its one feature, and says so."""

from __future__ import annotations

import importlib
import warnings
from typing import Any

# torch has no public name for these, and nothing here could do without them.
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["private", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]

_mentioned: set[str] = set()


def private(owner: Any, name: str, feature: str) -> Any:
    """The attribute of an object, or of the module that a string names. None, with one warning, if it is missing."""
    try:
        return getattr(importlib.import_module(owner) if isinstance(owner, str) else owner, name)
    except (ImportError, AttributeError):
        if feature not in _mentioned:
            _mentioned.add(feature)
            where = owner if isinstance(owner, str) else getattr(owner, "__name__", type(owner).__name__)
            warnings.warn(
                f"The installed {where} has no {name}, so diffusers_omni_quant does without {feature}. "
                "Upgrading diffusers_omni_quant may bring it back.",
                stacklevel=2,
            )
        return None
