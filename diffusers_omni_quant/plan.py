"""Decides what happens to each layer of a model, and records why."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import nn

from .blueprint import Blueprint
from .checkpoints.matching import inside
from .checkpoints.renaming import file_groups
from .checkpoints.stored import Stored
from .patterns import matches_any, suggest_layers, user_pattern_matches


@dataclass(frozen=True)
class LayerPlan:
    format: str | None = None
    """"FP8", a GGML block type, or None for a layer that stays as it is."""
    fp8_matmul: bool = False
    note: str = ""


@dataclass
class Plan:
    layers: dict[str, LayerPlan] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    """Modules that are not loaded, with the error that using one gives."""

    def to_dict(self) -> dict[str, Any]:
        groups = defaultdict(list)
        for name, layer in self.layers.items():
            groups[layer].append(name)
        return {"layers": [{**asdict(layer), "names": names} for layer, names in groups.items()], "absent": self.absent}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Plan:
        layers = {
            name: LayerPlan(group["format"], group["fp8_matmul"], group["note"])
            for group in data["layers"]
            for name in group["names"]
        }
        return cls(layers, dict(data["absent"]))


def check_patterns(patterns: Iterable[str], layers: Iterable[str], owner: str) -> None:
    names = list(layers)
    for pattern in patterns:
        if not any(user_pattern_matches(pattern, name) for name in names):
            raise ValueError(f"The pattern {pattern!r} matches no layer of {owner}. {suggest_layers(pattern, names)}")


def patternable_layers(blueprint: Blueprint) -> list[str]:
    return [name for name, module in blueprint.model.named_modules() if isinstance(module, nn.Linear | nn.Embedding)]


def _user_skip(patterns: Iterable[str], name: str) -> str | None:
    return next((f"excluded by {pattern!r}" for pattern in patterns if user_pattern_matches(pattern, name)), None)


def plan_online(
    blueprint: Blueprint,
    absent: dict[str, str],
    excluded: Iterable[str],
    forced: Iterable[str],
    choose: Callable[[str, str, nn.Linear], LayerPlan],
) -> Plan:
    """`choose` is asked about each linear layer that is not skipped. `forced` patterns overrule the default skips."""
    plan, tied = Plan(absent=absent), {*blueprint.ties, *blueprint.ties.values()}
    groups = file_groups(list(blueprint.linears), blueprint.family) if blueprint.family.architecture else ()
    published = {name: source for source, names, _ in groups for name in names}
    for name, linear in blueprint.linears.items():
        if inside(name, absent):
            continue
        is_forced = any(user_pattern_matches(pattern, name) for pattern in forced)
        is_forced &= not matches_any(blueprint.never_packed, name)
        reason = _user_skip(excluded, name) or (None if is_forced else blueprint.default_skip(name))
        if reason is None and type(linear) is not nn.Linear:
            reason = f"{type(linear).__name__} is not a plain nn.Linear"
        if reason is None and f"{name}.weight" in tied:
            reason = "shares its weight"
        plan.layers[name] = LayerPlan(note=reason) if reason else choose(name, published.get(name, name), linear)
    return plan


def plan_from_file(
    blueprint: Blueprint,
    absent: dict[str, str],
    excluded: Iterable[str],
    tensors: Mapping[str, Stored],
    fp8_matmul: bool,
) -> Plan:
    """Whatever the file packs stays packed, wherever a layer can hold it."""
    plan = Plan(absent=absent)
    aliases = {
        alias.removesuffix(".weight"): source.removesuffix(".weight") for alias, source in blueprint.ties.items()
    }
    for name in patternable_layers(blueprint):
        if inside(name, absent) or name in aliases:
            continue
        module, stored = blueprint.model.get_submodule(name), tensors[f"{name}.weight"]
        sharers = [name, *(alias for alias, source in aliases.items() if source == name and not inside(alias, absent))]
        is_table = type(module) is nn.Embedding and module.max_norm is None and stored.read_scales is None
        if not stored.packed:
            layer = LayerPlan(note="not quantized in the file")
        elif reason := next(filter(None, (_user_skip(excluded, sharer) for sharer in sharers)), None):
            layer = LayerPlan(note=reason)
        elif matches_any(blueprint.never_packed, name):
            layer = LayerPlan(note="on the model's float32 list")
        elif not (is_table or type(module) is nn.Linear):
            layer = LayerPlan(note=f"{type(module).__name__} cannot hold {stored.format}")
        else:
            layer = LayerPlan(stored.format)
            if fp8_matmul and not is_table:
                reason = "the file asks for it" if stored.weight_only else blueprint.default_skip(name)
                layer = replace(layer, note=f"weight-only: {reason}") if reason else replace(layer, fp8_matmul=True)
        plan.layers |= dict.fromkeys(sharers, layer)
    return plan
