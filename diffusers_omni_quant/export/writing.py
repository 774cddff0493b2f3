"""What the two kinds of exported file share."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

from ..common.errors import InputError
from ..common.staging import check_vacant, staged
from ..families import Family
from ..planning.plan import LayerPlan, Plan
from ..products import DENSE
from ..weights.checkpoints.stored import Stored, in_memory
from .selecting import Transformer


def paths_for(names: Iterable[str], path: Path) -> dict[str, Path]:
    """A file holds one transformer, so each further one gets a file beside it."""
    first, *others = names
    return {first: path} | {name: path.with_stem(f"{path.stem}-{name}") for name in others}


def write_files(
    transformers: Mapping[str, Transformer], path: Path, overwrite: bool, write: Callable[[Transformer, Path], None]
) -> list[Path]:
    """All the files or none, so that one expert is never left beside another export's."""
    paths = paths_for(transformers, path)
    for each in paths.values():
        check_vacant(each, overwrite)
    with staged(path.parent, overwrite=overwrite) as new:
        for name, transformer in transformers.items():
            write(transformer, new / paths[name].name)
    return list(paths.values())


def joined_plan(name: str, parts: Sequence[str], plan: Plan) -> LayerPlan:
    """For a tensor of the file, which may hold several of the model's."""
    layers = [plan.layers.get(part.removesuffix(".weight"), LayerPlan()) for part in parts]
    if len({layer.format for layer in layers}) > 1:
        warnings.warn(f"The parts of {name} differ in type, so it is written unquantized.", stacklevel=2)
        return LayerPlan()
    return next((layer for layer in layers if layer.product == DENSE), layers[0])


def finite(name: str, stored: Stored, dtype: torch.dtype) -> torch.Tensor:
    values = stored.read().to(dtype)
    if not bool(values.isfinite().all()):
        raise InputError(f"Cannot export {name}: it has values that are not finite.")
    return values


def with_extras(transformer: Transformer, family: Family) -> dict[str, Stored]:
    """The model's tensors, with its companions', and the markers and the buffers that ComfyUI looks for."""
    model = transformer.model
    flags = {marker: torch.zeros(0) for marker, setting in family.flags.items() if model.config.get(setting)}
    buffers = {name: model.get_buffer(name).float() for name in family.exported_buffers}
    extras = {name: in_memory(tensor) for name, tensor in (flags | buffers).items()}
    for module, tensors in transformer.companions.items():
        extras |= {f"{module}.{name}": stored.unpacked() for name, stored in tensors().items()}
    return transformer.tensors() | extras
