"""A reference from a helper back to the module that owns it."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn


class Backlink:
    """Weak, so that `del model` frees its memory at once; copied and pickled together with the module."""

    def __init__(self, module: nn.Module) -> None:
        self._reference = weakref.ref(module)

    @property
    def module(self) -> Any:
        return self._reference()

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        return Backlink, (self.module,)
