"""What each layer is, what runs it, and why anything is left alone or slower than it could be."""

from __future__ import annotations

import io
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from rich.console import Console, Group
from torch import nn

from ..formats import FORMATS
from ..fusion import block_forwards
from ..fusion.attention import attention_note
from ..fusion.compiled import CompiledForward, StockForward
from ..fusion.forward import BlockForward
from ..fusion.guard import FusedForward
from ..hosts.models import config_of, is_pipeline, models_of, offload_groups
from ..kernels.runtime import failure
from ..kernels.scaled_gemm import HOPPER_FORM
from ..layers import PackedWeight, QuantizedLinear
from ..layers.joined import JoinedLinear
from ..placement import device_of, is_denoiser, note_of, streamed_bytes
from ..planning.plan import Plan
from ..planning.risks import other_weights
from ..products import DENSE, PRODUCTS
from ..weights.checkpoints.stored import TYPE_NAMES
from .tables import as_html, as_rich

_LARGE_TENSOR = 2**20


@dataclass(frozen=True)
class LayerReport:
    name: str
    format: str
    bytes: int
    kernel: str
    note: str
    error_share: float | None = None


@dataclass(frozen=True)
class BlockReport:
    name: str
    fused: bool
    note: str
    compiled: bool = False
    replayed: bool = False
    """Whether it has a CUDA graph now."""


@dataclass(frozen=True)
class ComponentReport:
    model: str
    method: str | None
    device: str
    bytes: int
    layers: list[LayerReport]
    blocks: list[BlockReport]
    note: str = ""
    streamed_bytes: int = 0


def _without_absent_shares(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in fields if key != "error_share" or value is not None}


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table, with like layers on one row. `to_dict()` lists every layer."""

    components: dict[str, ComponentReport]

    def to_dict(self) -> dict[str, Any]:
        total = sum(component.bytes for component in self.components.values())
        components = {name: asdict(each, dict_factory=_without_absent_shares) for name, each in self.components.items()}
        return {"bytes": total, "components": components}

    def __rich__(self) -> Group:
        return as_rich(self.components)

    def __repr__(self) -> str:
        out = io.StringIO()
        Console(file=out, width=max(Console().width, 100), color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in out.getvalue().splitlines()).strip("\n")

    def _repr_html_(self) -> str:
        return as_html(self.components)


def report(pipeline_or_model: Any) -> Report:
    """Describe a pipeline's models, or one model, as they would run now."""
    if not (isinstance(pipeline_or_model, nn.Module) or is_pipeline(pipeline_or_model)):
        raise TypeError(f"report() takes a pipeline or a model, not {type(pipeline_or_model).__name__}.")
    models = models_of(pipeline_or_model)
    return Report({name: describe(model, config_of(model), _run_device(model)) for name, model in models.items()})


def _run_device(model: Any) -> torch.device:
    """An offloaded model rests in one place and runs in another."""
    candidates = [
        device_of(model),
        *(group.onload_device for group in offload_groups(model)),
        *(getattr(getattr(module, "_hf_hook", None), "execution_device", None) for module in model.modules()),
        next(model.parameters(), torch.empty(0)).device,
    ]
    device = torch.device(next(candidate for candidate in candidates if candidate is not None))
    return (
        torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" and device.index is None else device
    )


def describe(model: nn.Module, config: Any, device: torch.device) -> ComponentReport:
    planned = getattr(config, "plan", None)
    plan = planned or Plan()
    counted: set[int] = set()

    def size(tensors: Iterable[torch.Tensor]) -> int:
        fresh = {id(tensor): _stored_bytes(tensor) for tensor in tensors if id(tensor) not in counted}
        counted.update(fresh)
        return sum(fresh.values())

    layers = []
    for path, module in model.named_modules():
        if not isinstance(module, nn.Linear | nn.Embedding) or isinstance(module, JoinedLinear):
            continue
        name = path.removesuffix(".base_layer")
        note = plan.layers[name].note if name in plan.layers else _unplanned_note(name, module, bool(planned))
        adapters = [tensor for term in getattr(module, "low_rank", ()) for tensor in term[:2]]
        if isinstance(module, PackedWeight):
            kernel, slower = _kernel(module, device)
            notes = (note, slower, "with a fused adapter" if adapters else None)
            format, note = module.format, "; ".join(dict.fromkeys(filter(None, notes)))
        elif config is not None and not planned and type(module.weight) is not nn.Parameter:
            format, kernel = type(module.weight).__name__, "another quantizer"
        else:
            format, kernel = TYPE_NAMES.get(module.weight.dtype, str(module.weight.dtype)), "torch"
        stored = size([*module.parameters(), *module.buffers(), *adapters])
        layers.append(LayerReport(name, format, stored, kernel, note, plan.error_shares.get(name)))
    smallest = min(_LARGE_TENSOR, sum(map(_stored_bytes, model.parameters())) / 100)
    for name, weight in other_weights(model).items() if planned else ():
        if weight.nbytes >= smallest:
            format = TYPE_NAMES.get(weight.dtype, str(weight.dtype))
            layers.append(
                LayerReport(name.removesuffix(".weight"), format, size([weight]), "torch", "not a linear layer")
            )
    layers += [LayerReport(name, "absent", 0, "", reason) for name, reason in plan.absent.items()]

    asked = getattr(config, "attention", None)
    blocks = [_block(name, forward, device, asked) for name, forward in block_forwards(model).items()]
    if planned and not blocks:
        note = "this model has no fused blocks" if config.fused else "fused=False"
        blocks.append(BlockReport("", False, f"{note}; the stock attention" if config.attention else note))

    total = sum(layer.bytes for layer in layers) + size([*model.parameters(), *model.buffers()])
    method = None if config is None else str(getattr(config.quant_method, "value", config.quant_method))
    remarks = (vars(model).get("_omni_quant_note"), note_of(model))
    note = "; ".join(filter(None, remarks))
    streamed = min(streamed_bytes(model), total)
    return ComponentReport(type(model).__name__, method, str(device), total, layers, blocks, note, streamed)


def why_attention_is_unused(pipeline: Any) -> str | None:
    """After a call, for a pipeline in which no block has run the faster attention that was asked for."""
    for name, model in models_of(pipeline).items():
        if (asked := getattr(config_of(model), "attention", None)) and is_denoiser(name, type(model)):
            notes = [block.note for block in report(model).components["model"].blocks]
            wanted = "sparse attention" if asked == "sparse" else "8-bit attention"
            if not any(part.startswith(wanted) for note in notes for part in note.split("; ")):
                return f"{name} ran no {wanted} ({notes[-1]})."
    return None


def _block(name: str, forward: BlockForward, device: torch.device, asked: str | None) -> BlockReport:
    obstacle = forward.obstacle(device) or forward.last_call_obstacle
    is_fused = obstacle is None and isinstance(forward, FusedForward)
    is_compiled = obstacle is None and isinstance(forward, CompiledForward)
    attention = attention_note(forward.owner.module, device) if is_fused else ""
    if is_compiled and isinstance(forward, CompiledForward):
        attention = forward.attention_note + ("; dense: only fused blocks are sparse" if asked == "sparse" else "")
    if type(forward) is StockForward:
        obstacle = obstacle or "too little to gain from a compile"
    notes = obstacle, attention or (asked and "the stock attention") or None, forward.replays.failure
    return BlockReport(name, is_fused, "; ".join(filter(None, notes)), is_compiled, bool(forward.replays))


def _stored_bytes(tensor: torch.Tensor) -> int:
    """A tensor subclass, such as torchao's, gives the size of the dense tensor that it stands for."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.nbytes
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return sum(_stored_bytes(part) for part in parts if isinstance(part, torch.Tensor))


def _unplanned_note(name: str, module: nn.Module, quantized: bool) -> str:
    if not quantized:
        return ""
    return "adapter" if "lora_" in name else "embedding" if isinstance(module, nn.Embedding) else "added after loading"


def _kernel(layer: PackedWeight, device: torch.device) -> tuple[str, str | None]:
    """What runs the layer, and why that is not the fastest way."""
    format = FORMATS[layer.format]
    if not isinstance(layer, QuantizedLinear):
        obstacle = format.decode_obstacle(device, layer.code)
        return f"{'torch' if obstacle else 'Triton'} decode of used rows", obstacle
    code, stand_in = layer.code_on(device), layer.product_obstacle(device)
    label = PRODUCTS[DENSE if stand_in else layer.product].label
    if code.dtype is not None:
        stand_in = failure(HOPPER_FORM)
    if format.is_operand(layer.in_features, code):
        return label, stand_in
    obstacle = format.decode_obstacle(device, code)
    return f"{'torch' if obstacle else 'Triton'} decode, {label}", stand_in or obstacle
