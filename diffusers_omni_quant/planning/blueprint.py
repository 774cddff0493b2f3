"""What planning and loading need to know about a model that has no weights yet."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from ..families import Family, unwrapped
from ..weights.checkpoints.stored import Checkpoint
from .patterns import matches_any


@dataclass
class Blueprint:
    """Describes the dense model, even once a plan has been applied to `model`."""

    model: nn.Module
    family: Family
    is_sensitive: Callable[[str], bool]
    """The library's rule for layers that stay unquantized, besides the family's list."""
    dtype: torch.dtype = torch.float32
    is_modulation: Callable[[str], bool] = lambda name: False
    """Whether a layer is a repeated block's own modulation."""
    float32_modules: tuple[str, ...] = ()
    """The model's own list of modules that lose too much in half precision."""
    kept_in_float32: tuple[str, ...] = ()
    """Those of them that the library loads in float32, given `dtype`."""
    never_packed: tuple[str, ...] = ()
    """Modules that must keep float parameters, whatever the file or the user says."""
    ties: Mapping[str, str] = field(default_factory=dict)
    """Tensors that are another tensor under a second name."""
    head_size: int = 2
    header_settings: Mapping[str, float] = field(default_factory=dict)
    """What a GGUF file of this model says in its header, by key."""
    converter: Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]] | None = None
    """The library's conversion of original names."""
    ignored: tuple[str, ...] = ()
    """The library's regular expressions for tensors that a checkpoint may have and the model does not need."""
    with_own_names: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint
    """The library's renaming of a checkpoint that an older release of it saved."""

    def __post_init__(self) -> None:
        modules = dict(self.model.named_modules())
        self.name = type(self.model).__name__
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.model.state_dict().items()}
        computed = (name for name, _ in self.model.named_buffers() if name not in self.shapes)
        self.ignored += tuple({rf"(^|\.){re.escape('.'.join(name.split('.')[-2:]))}$" for name in computed})
        self.layers = {name: layer for name, layer in modules.items() if isinstance(layer, nn.Linear | nn.Embedding)}
        self._modules = {unwrapped(name): name for name in modules}
        stack = self.find("layers") if self.find("embed_tokens") else None
        self.decoder_layers = [f"{stack}.{name}" for name, _ in modules[stack].named_children()] if stack else []

    def find(self, unwrapped_name: str) -> str | None:
        """The full name of a module, if the model has it."""
        return self._modules.get(unwrapped_name)

    def untie_stored(self, stored: Collection[str]) -> None:
        """A checkpoint that holds both ends of a tie is believed over the config, as transformers believes it."""
        names = set(map(unwrapped, stored))
        self.ties = {
            alias: source for alias, source in self.ties.items() if not {unwrapped(alias), unwrapped(source)} <= names
        }

    @contextlib.contextmanager
    def tied(self) -> Iterator[nn.Module]:
        """The model with its ties in force, as it will be once it is loaded, so that a tied weight counts once."""
        replaced = []
        for alias, source in self.ties.items():
            owner, origin = (self.model.get_submodule(name.rpartition(".")[0]) for name in (alias, source))
            for key in {"weight", "qweight"} & owner._parameters.keys() & origin._parameters.keys():
                replaced.append((owner, key, owner._parameters[key]))
                owner._parameters[key] = origin._parameters[key]
        try:
            yield self.model
        finally:
            for owner, key, parameter in replaced:
                owner._parameters[key] = parameter

    def default_skip(self, layer: str) -> str | None:
        """Why a layer stays unquantized unless the user says otherwise."""
        if isinstance(self.layers[layer], nn.Embedding):
            return "embedding"
        if matches_any(self.float32_modules, layer):
            return "on the model's float32 list"
        if matches_any(self.family.vision, layer):
            return "vision tower"
        if matches_any(self.family.sensitive, layer) or self.is_sensitive(layer):
            return "sensitive layer"
        return None
