"""Makes a model's one plan from its config: for weights that are quantized as they load, or for those of a file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from torch import nn

from ..common.errors import InputError
from ..formats import FORMATS
from ..products import DENSE
from ..weights.checkpoints.renaming import file_groups
from ..weights.checkpoints.stored import Stored
from .blueprint import Blueprint
from .configs import FILE_OR_TYPE, BaseConfig, GGUFConfig
from .matching import inside
from .patterns import abridged, matches_any, suggest_layers, user_pattern_matches
from .plan import LayerPlan, Plan, damaged_plan

_WEIGHT_ONLY, _FILE_ASKS = "weight-only: ", "the file asks for it"


class NothingToQuantizeError(InputError):
    def __init__(self, model: str, reasons: str) -> None:
        super().__init__(f"This config quantizes no layer of {model}: {reasons}.")
        self.reasons = reasons


def check_patterns(patterns: Iterable[str], layers: Iterable[str], owner: str) -> None:
    names = list(layers)
    for pattern in patterns:
        if not any(user_pattern_matches(pattern, name) for name in names):
            raise InputError(f"The pattern {pattern!r} matches no layer of {owner}. {suggest_layers(pattern, names)}")


def check_config(config: BaseConfig, blueprint: Blueprint) -> None:
    if isinstance(config, GGUFConfig) and config.source is None and config.quant_type is None:
        raise InputError(f"{FILE_OR_TYPE} It needs neither only for a model that was saved quantized.")
    check_patterns(config.patterns, blueprint.layers, blueprint.name)
    linears = [name for name, layer in blueprint.layers.items() if isinstance(layer, nn.Linear)]
    check_patterns(config.typed_patterns, linears, f"{blueprint.name} that is linear")


def _match(patterns: Iterable[str], names: list[str]) -> str | None:
    return next((pattern for pattern in patterns for name in names if user_pattern_matches(pattern, name)), None)


def _weights(blueprint: Blueprint, absent: Mapping[str, str]) -> Iterator[tuple[str, list[str]]]:
    """Each layer that has a weight of its own, with all the layers that hold that weight."""
    aliases = {a.removesuffix(".weight"): source.removesuffix(".weight") for a, source in blueprint.ties.items()}
    for name in blueprint.layers:
        if name not in aliases and not inside(name, absent):
            yield name, [name, *(a for a, source in aliases.items() if source == name and not inside(a, absent))]


def _cannot_pack(layer: nn.Module) -> str | None:
    if type(layer) is nn.Linear or (type(layer) is nn.Embedding and layer.max_norm is None):
        return None
    return f"{type(layer).__name__} is not a plain linear layer or token table"


def _refusal(config: BaseConfig, blueprint: Blueprint, holders: list[str]) -> str | None:
    """Why a weight stays dense, whatever else asks for it to be packed."""
    if pattern := _match(config.modules_to_not_convert, holders):
        return f"excluded by {pattern!r}"
    if any(matches_any(blueprint.never_packed, name) for name in holders):
        return "on the model's float32 list"
    return next(filter(None, (_cannot_pack(blueprint.layers[name]) for name in holders)), None)


def _packed(product: str, format: str, note: str, weight_only: str | None) -> LayerPlan:
    """`weight_only` is the reason, if the layer's activations are to stay unquantized."""
    # What a file asks for is noted whatever the product, since a saved model may run with another.
    if weight_only and (product != DENSE or weight_only == _FILE_ASKS):
        note = "; ".join(filter(None, (note, f"{_WEIGHT_ONLY}{weight_only}")))
    return LayerPlan(format, DENSE if weight_only else product, note)


def _encoded(config: BaseConfig, blueprint: Blueprint, name: str, published: str, weight_only: str | None) -> LayerPlan:
    shape = blueprint.shapes[f"{name}.weight"]
    format, note = config.format_for(name, published, shape[1])
    if format is None:
        return LayerPlan(note=note)
    return _packed(config.product_for(format, shape), format, note, weight_only)


def _skip(config: BaseConfig, blueprint: Blueprint, holders: list[str]) -> str | None:
    """Why a weight stays dense unless it is asked for, and is then weight-only."""
    if len(holders) > 1:
        return blueprint.default_skip(holders[0]) or "shares its weight"
    is_typed = isinstance(blueprint.layers[holders[0]], nn.Linear) and _match(config.typed_patterns, holders)
    return None if is_typed else blueprint.default_skip(holders[0])


def plan_online(config: BaseConfig, blueprint: Blueprint, absent: dict[str, str]) -> Plan:
    layers: dict[str, LayerPlan] = {}
    groups = file_groups(list(blueprint.layers), blueprint.family) if blueprint.family.architecture else ()
    published = {name: source for source, names, _ in groups for name in names}
    for name, holders in _weights(blueprint, absent):
        skip = _skip(config, blueprint, holders)
        wanted = _match(config.modules_to_convert, holders) or (
            config.packs_modulation and blueprint.is_modulation(name)
        )
        if reason := _refusal(config, blueprint, holders) or (None if wanted else skip):
            layers |= dict.fromkeys(holders, LayerPlan(note=reason))
        else:
            layers |= dict.fromkeys(holders, _encoded(config, blueprint, name, published.get(name, name), skip))
    if not any(layer.format for layer in layers.values()):
        reasons = abridged({layer.note for layer in layers.values()}) or "it has no linear layers"
        raise NothingToQuantizeError(blueprint.name, reasons)
    return Plan(layers, absent)


def plan_from_file(
    config: BaseConfig, blueprint: Blueprint, absent: dict[str, str], tensors: Mapping[str, Stored]
) -> Plan:
    """Whatever the file packs stays packed, wherever a layer can hold it."""
    layers: dict[str, LayerPlan] = {}
    for name, holders in _weights(blueprint, absent):
        stored, skip = tensors[f"{name}.weight"], blueprint.default_skip(name)
        if not stored.packed and not _match(config.modules_to_convert, holders):
            layer = LayerPlan(note="not quantized in the file")
        elif reason := _refusal(config, blueprint, holders):
            layer = LayerPlan(note=reason)
        elif stored.packed:
            product = config.product_for(stored.format, blueprint.shapes[f"{name}.weight"])
            layer = _packed(product, stored.format, "", _FILE_ASKS if stored.weight_only else skip)
        else:
            layer = _encoded(config, blueprint, name, name, skip)
        layers |= dict.fromkeys(holders, layer)
    return Plan(layers, absent)


def with_products(saved: Plan, config: BaseConfig, blueprint: Blueprint) -> Plan:
    """The plan of the same weights, with the products of `config`."""
    layers = dict(saved.layers)
    for name, holders in _weights(blueprint, saved.absent):
        if (layer := layers.get(name)) is None or layer.format is None:
            continue
        product = config.product_for(layer.format, blueprint.shapes[f"{name}.weight"])
        if product != layer.product and _WEIGHT_ONLY not in layer.note:
            skip = _skip(config, blueprint, holders) if layer.product == DENSE else None
            layers |= dict.fromkeys(layers.keys() & holders, _packed(product, layer.format, layer.note, skip))
    return Plan(layers, saved.absent, error_shares=saved.error_shares)


def check_saved(plan: Plan, blueprint: Blueprint) -> None:
    for name, layer in plan.layers.items():
        if layer.format is None:
            continue
        if name not in blueprint.layers or _cannot_pack(blueprint.layers[name]):
            raise damaged_plan(f"it packs {name!r}, which is no linear layer or token table of {blueprint.name}")
        try:
            FORMATS[layer.format].row_bytes(blueprint.shapes[f"{name}.weight"][1])
        except ValueError as error:
            raise damaged_plan(f"{layer.format} cannot hold {name}") from error
    if unknown := plan.absent.keys() - dict(blueprint.model.named_modules()).keys():
        raise damaged_plan(f"it leaves out {min(unknown)!r}, which {blueprint.name} does not have")
    if plan.saved_digest not in (None, plan.digest()):
        raise damaged_plan("it was edited after the weights were saved")
