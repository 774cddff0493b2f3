"""`fuse_lora` on quantized layers. The adapter stays beside the packed weight: rounded into it, a weak one is lost."""

from __future__ import annotations

from typing import Any

import torch
from accelerate.utils import align_module_device

from ..errors import InputError
from ..layers import LowRank


def _values(linear: torch.nn.Module, name: str) -> torch.Tensor:
    with align_module_device(linear):  # Sequential offloading leaves adapters on the meta device.
        return getattr(linear, name).detach().clone()


def merge(lora: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    from peft.tuners.tuners_utils import check_adapters_to_merge

    base = lora.get_base_layer()
    for name in check_adapters_to_merge(lora, adapter_names) or ():
        if name not in lora.lora_A:
            continue
        if name in lora.lora_variant:
            raise InputError(
                f"The adapter {name!r} is not plain LoRA, and cannot be fused into a quantized layer. Leave it unfused."
            )
        scaling = float(lora.scaling[name])
        term = LowRank(_values(lora.lora_A[name], "weight"), _values(lora.lora_B[name], "weight") * scaling)
        if safe_merge and not (term.down.isfinite().all() and term.up.isfinite().all()):
            raise InputError(f"The adapter {name!r} has values that are not finite, and was not fused.")
        if lora.lora_bias[name]:
            if base.bias is None or base.bias.is_meta:
                raise InputError(f"The adapter {name!r} has a bias, and the layer has none in memory to fuse it into.")
            lora.__dict__.setdefault("_biases_before", {})[name] = base.bias.detach().clone()
            base.bias.data += _values(lora.lora_B[name], "bias").to(base.bias) * scaling
        base.low_rank.append(term)
        lora.merged_adapters.append(name)


def unmerge(lora: Any) -> None:
    base = lora.get_base_layer()
    while lora.merged_adapters:
        name = lora.merged_adapters.pop()
        base.low_rank.pop()
        if (bias := lora.__dict__.get("_biases_before", {}).pop(name, None)) is not None:
            base.bias.data.copy_(bias)
