"""Where transformers goes by parameter names, a packed layer's `qweight` has to stand for `weight`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from transformers import PreTrainedModel

from ...common.errors import InputError
from ...common.private import private
from ...layers.base import packed_key
from ...layers.linear import INPUT_SCALE, LOW_RANK_KEYS
from ...weights.checkpoints.stored import Checkpoint

_FEATURE = "checkpoints in the names of older transformers releases"


def under_model_names(model: Any, own: Mapping[str, Any], checkpoint: Checkpoint) -> Checkpoint:
    """Checkpoints keep the names of older transformers releases. `own` has the dense model's names as its keys."""
    mapping_of = private("transformers.conversion_mapping", "get_model_conversion_mapping", _FEATURE)
    parts = ("WeightRenaming", "WeightConverter", "rename_source_key")
    renaming, converting, rename_source_key = (private("transformers.core_model_loading", n, _FEATURE) for n in parts)
    if None in (mapping_of, renaming, converting, rename_source_key):
        return checkpoint
    transforms = mapping_of(model)
    renamings = [transform for transform in transforms if isinstance(transform, renaming)]
    converters = [transform for transform in transforms if isinstance(transform, converting)]
    # The keys of quantized layers are not the dense model's, so each is renamed as its layer's weight.
    tensors = {}
    for key, stored in checkpoint.tensors.items():
        module, _, last = key.rpartition(".")
        is_ours = last in ("qweight", "scale", INPUT_SCALE) or last.startswith(LOW_RANK_KEYS)
        # A layer that shares another's bytes is saved with its scale and its empty weight alone.
        is_packed = f"{module}.qweight" in checkpoint.tensors or f"{module}.weight" in checkpoint.tensors
        name = f"{module}.weight" if is_ours and is_packed and key not in own else key
        if name not in own:
            name, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, own)
            if converter is not None:
                raise InputError(f"{type(model).__name__} is not supported: transformers reshapes {key} as it loads.")
        tensors[name.removesuffix("weight") + last if is_ours and name.endswith(".weight") else name] = stored
    return Checkpoint(checkpoint.name, tensors)


def _owners(model: Any) -> Iterator[tuple[str, Any]]:
    """The model and its submodels, each of which lists ties of its own, with the prefix of their names."""
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            yield f"{name}." if name else "", module


def _set_ties(owner: Any, ties: dict[str, str]) -> None:
    if ties != owner.all_tied_weights_keys:
        owner.all_tied_weights_keys, owner._tied_weights_keys = ties, dict(ties)


def tie_packed(model: Any, supplied: Collection[str]) -> None:
    """Packed layers share `qweight`, unless the checkpoint supplies both, and absent ones share nothing."""
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    for prefix, owner in _owners(model):
        ties = {}
        for alias, source in owner.all_tied_weights_keys.items():
            packed_alias, packed_source = packed_key(alias), packed_key(source)
            if {prefix + alias, prefix + source} <= parameters:
                ties[alias] = source
            elif {
                prefix + packed_alias,
                prefix + packed_source,
            } <= parameters and prefix + packed_alias not in supplied:
                ties[packed_alias] = packed_source
        _set_ties(owner, ties)


def tie_dense(model: Any) -> None:
    """Undo `tie_packed`, once the layers are dense again."""
    for _, owner in _owners(model):
        pairs = owner.all_tied_weights_keys.items()
        _set_ties(owner, {_dense_key(alias): _dense_key(source) for alias, source in pairs})
    model.tie_weights(recompute_mapping=False)


def _dense_key(key: str) -> str:
    return key.replace(".qweight", ".weight")
