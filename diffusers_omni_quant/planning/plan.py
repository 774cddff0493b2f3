"""What happens to each layer of a model and why, and the form in which a saved model records that."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..common.errors import InputError
from ..formats import FORMATS
from ..products import DENSE, PRODUCTS

_KEYS = {"layers", "absent", "digest", "error_shares"}


@dataclass(frozen=True)
class LayerPlan:
    format: str | None = None
    """A key of `FORMATS`, or None for a layer that stays as it is."""
    product: str = DENSE
    note: str = ""


@dataclass
class Plan:
    layers: dict[str, LayerPlan] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    """Modules that are not loaded, each with the reason and the remedy."""
    saved_digest: str | None = field(default=None, compare=False)
    error_shares: dict[str, float] = field(default_factory=dict)
    """For a model that was planned to a size, each layer's share of the output's squared error."""

    def packed_bytes(self, shapes: Mapping[str, Sequence[int]]) -> int:
        """Of the packed layers' rows, given each such layer's weight's shape."""
        formats = {name: FORMATS[layer.format] for name, layer in self.layers.items() if layer.format}
        return sum(rows * formats[name].row_bytes(columns) for name, (rows, columns) in shapes.items())

    def digest(self) -> str:
        """Some formats have rows of one size, as Q4_0 and Q4_K do, so an edited plan can fit the weights."""
        packed = sorted((name, layer.format, layer.product) for name, layer in self.layers.items() if layer.format)
        return hashlib.sha256(json.dumps([packed, sorted(self.absent)]).encode()).hexdigest()[:16]

    def to_dict(self) -> dict[str, Any]:
        groups = defaultdict(list)
        for name, layer in self.layers.items():
            groups[layer].append(name)
        layers = [
            {"format": layer.format, "product": layer.product, "note": layer.note, "names": names}
            for layer, names in groups.items()
        ]
        shares = {"error_shares": self.error_shares} if self.error_shares else {}
        return {"layers": layers, "absent": self.absent, "digest": self.digest(), **shares}

    @classmethod
    def from_dict(cls, data: Any, version: int) -> Plan:
        _check_keys(data, _KEYS, optional={"digest", "error_shares"})
        groups, absent = _typed(data, "layers", list), _typed(data, "absent", dict)
        plan = cls({}, {name: _typed(absent, name, str) for name in absent}, data.get("digest"))
        shares = _typed(data, "error_shares", dict) if "error_shares" in data else {}
        plan.error_shares = {name: _typed(shares, name, float) for name in shares}
        for group in groups:
            _check_keys(group, {"format", "fp8_matmul" if version == 1 else "product", "note", "names"})
            if version == 1:
                product = "fp8" if _typed(group, "fp8_matmul", bool) else DENSE
            else:
                product = _known(group, "product", PRODUCTS)
            format = None if group["format"] is None else _known(group, "format", FORMATS)
            layer = LayerPlan(format, product, _typed(group, "note", str))
            for name in _typed(group, "names", list):
                if not isinstance(name, str) or name in plan.layers:
                    raise damaged_plan(f"it lists {name!r} twice, or that is no layer's name")
                plan.layers[name] = layer
        return plan


def damaged_plan(cause: str) -> InputError:
    return InputError(
        f"The plan in this model's quantization_config cannot be used: {cause}. "
        "Restore config.json as it was saved, or upgrade diffusers_omni_quant if a newer release saved it."
    )


def _check_keys(data: Any, keys: set[str], optional: set[str] | None = None) -> None:
    if not isinstance(data, dict):
        raise damaged_plan(f"it has {data!r:.40} in place of an object")
    if unknown := data.keys() - keys:
        raise damaged_plan(f"it has the unknown key {min(unknown)!r}")
    if missing := keys - data.keys() - (optional or set()):
        raise damaged_plan(f"it lacks the key {min(missing)!r}")


def _typed(data: dict[str, Any], key: str, kind: type) -> Any:
    if not isinstance(data[key], kind):
        raise damaged_plan(f"its {key!r} is {data[key]!r:.40}")
    return data[key]


def _known(data: dict[str, Any], key: str, names: dict[str, Any]) -> str:
    if _typed(data, key, str) not in names:
        raise damaged_plan(f"it names the unknown {key} {data[key]!r}")
    return data[key]
