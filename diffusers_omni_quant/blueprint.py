"""What planning and loading need to know about a model that has no weights yet."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from .families import Family
from .patterns import matches_any, unwrapped


@dataclass
class Blueprint:
    model: nn.Module
    """On the meta device."""
    family: Family
    is_sensitive: Callable[[str], bool]
    """The host library's rule for layers that stay unquantized, besides the family's list."""
    float32_modules: tuple[str, ...] = ()
    """The model's own list of modules that lose too much in half precision."""
    ties: Mapping[str, str] = field(default_factory=dict)
    """Tensors that are another tensor under a second name."""
    head_size: int = 2
    converter: Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]] | None = None
    """The host's conversion of original names, for a family with no rules."""
    never_packed: tuple[str, ...] = ()
    """Modules that must keep float parameters, whatever the file or the user says."""

    def __post_init__(self) -> None:
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.model.state_dict().items()}
        self.linears = {name: module for name, module in self.model.named_modules() if isinstance(module, nn.Linear)}

    @functools.cached_property
    def _modules(self) -> dict[str, str]:
        return {unwrapped(name): name for name, _ in self.model.named_modules()}

    def find(self, unwrapped_name: str) -> str | None:
        """The full name of a module, if the model has it."""
        return self._modules.get(unwrapped_name)

    @functools.cached_property
    def decoder_layers(self) -> list[str]:
        stack = self.find("layers") if self.find("embed_tokens") else None
        return [f"{stack}.{name}" for name, _ in self.model.get_submodule(stack).named_children()] if stack else []

    def untie_stored(self, stored: Collection[str]) -> None:
        """A checkpoint that holds both ends of a tie is believed over the config, as transformers believes it."""
        self.ties = {alias: source for alias, source in self.ties.items() if not (alias in stored and source in stored)}

    def default_skip(self, layer: str) -> str | None:
        """Why a linear layer stays unquantized unless the user says otherwise."""
        if matches_any(self.float32_modules, layer):
            return "on the model's float32 list"
        if matches_any(self.family.vision, layer):
            return "vision tower"
        if matches_any(self.family.sensitive, layer) or self.is_sensitive(layer):
            return "sensitive layer"
        return None
