"""The vocabulary in which a model family is described."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

Key = TypeVar("Key", bound=Sequence[str])
Layout = Literal["rows", "swapped_halves", "interleaved_heads", "qkv_by_head", "frames", "flat", "plus_one"]
Shapes = Mapping[str, tuple[int, ...]]

_WRAPPERS = re.compile(r"^((model|language_model)\.)+")


def unwrapped(name: str) -> str:
    """`name` without the wrappers around a decoder, which differ between classes, versions and checkpoints."""
    return _WRAPPERS.sub("", name)


@dataclass(frozen=True)
class Rule:
    """A module's or tensor's name in published files, and its name in the model. `#` is a block index.

    Several targets split the rows of one source; several sources are joined. `layout` says how the file differs:
    its two halves are swapped, each head's rows are interleaved, each head has its q, k and v together, it has one
    tensor per frame of a 3-D kernel, it is a vector, or its values are greater by one.
    """

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    layout: Layout = "rows"


def rules(
    names: Mapping[Key, Sequence[str]],
    file_prefix: str = "",
    model_prefix: str = "",
    layout: Layout = "rows",
) -> tuple[Rule, ...]:
    """A rule for each entry of `names`, where either side is a name or a tuple of names."""

    def under(prefix: str, given: Sequence[str]) -> tuple[str, ...]:
        return tuple(prefix + name for name in ((given,) if isinstance(given, str) else given))

    return tuple(Rule(under(file_prefix, old), under(model_prefix, new), layout) for old, new in names.items())


@dataclass(frozen=True)
class Family:
    name: str
    models: tuple[str, ...]
    """diffusers class names, or transformers model types."""
    markers: tuple[tuple[str, ...], ...] = ()
    """A file is of this family if it has all the tensors of any one group. The longest group wins."""
    rules: tuple[Rule, ...] = ()
    """Names that no rule covers are the model's own. Export uses the first rule for each target."""
    rules_for: Callable[[Collection[str]], Iterable[Rule]] = lambda names: ()
    """More rules, given the model's tensor names, where files count their blocks in another way."""
    bases: Mapping[str, Mapping[str, tuple[int, ...] | None]] = field(default_factory=dict)
    """Repositories that its files may belong to, each with what tells it from the others: model tensors, and the
    start of their shapes or None for one that it lacks."""
    settings: Callable[[Shapes], Mapping[str, Any]] = lambda shapes: {}
    """Entries of the model's config that a file's own tensors decide."""
    components: Mapping[str, str] = field(default_factory=dict)
    """Other components of the pipeline that its files hold whole, and the module under which each lies."""
    sensitive: tuple[str, ...] = ()
    """Layer patterns that stay unquantized by default."""
    architecture: str | None = None
    """`general.architecture` of an exported file. ComfyUI-GGUF admits only those on its list and then goes by the
    tensors' names, so a newer model borrows one."""
    surplus: tuple[str, ...] = ()
    """Patterns of file tensors that the model has no use for."""
    flags: Mapping[str, str] = field(default_factory=dict)
    """Marker tensors, and the config entry that each switches on."""
    exported_buffers: tuple[str, ...] = ()
    """Buffers that the model computes, and that ComfyUI expects in a file."""
    reshaped: tuple[str, ...] = ()
    """Patterns of model tensors that files store in another shape of the same size."""
    exchanged: tuple[tuple[str, str], ...] = ()
    """Pairs of model modules whose names some files have the wrong way round."""
    renumbered: tuple[str, ...] = ()
    """Lists of modules that files number with gaps."""
    widths: tuple[str, Mapping[int, str]] | None = None
    """A model tensor, and the release that each of its row counts belongs to."""
    overflows_float16: bool = False
    """Users report black pictures from it in float16."""

    # Text encoders only.
    header_architectures: tuple[str, ...] = ()
    """The values of `general.architecture` that its GGUF files have."""
    vision: tuple[str, ...] = ()
    """The modules that read images."""
    has_mmproj: bool = False
    may_lack_last_layers: bool = False
    may_lack_unused_tokens: bool = False
    last_state_read: Mapping[str, int] = field(default_factory=dict)
    """The deepest hidden state that pipelines read, by the start of their class name; "" stands for any other."""
