import contextlib
import copy
import functools

import diffusers
import peft
import torch

from diffusers_omni_quant import pipeline_config, report
from diffusers_omni_quant.hosts.models import models_of
from diffusers_omni_quant.placement.budget import least_room
from diffusers_omni_quant.placement.footprint import footprint_of
from diffusers_omni_quant.placement.members import member_of
from tests.compatibility.subjects import draw
from tests.support.shallow import SHALLOW


def load(spec="int8", folder=SHALLOW, **options):
    """The miniature is quantized once for each named setting, unless the load itself is under test."""
    if folder == SHALLOW and not options and isinstance(spec, str | None):
        return copy.deepcopy(_miniature(spec))
    return _loaded(spec, folder, **options)


@functools.cache
def _miniature(spec):
    return _loaded(spec, SHALLOW)


def _loaded(spec, folder, **options):
    quantization = {"quantization_config": pipeline_config(spec)} if spec else {}
    options.setdefault("dtype", torch.float32)
    return diffusers.DiffusionPipeline.from_pretrained(folder, **quantization, **options)


def adapted(model, rank=2):
    torch.manual_seed(0)
    model.requires_grad_(False).train()
    targets = ["to_q", "to_v", "to_qkv_mlp_proj"]
    model.add_adapter(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, init_lora_weights=False))
    return model


def tight(pipeline):
    """Limits under which every model has to stream nearly all that it can."""
    footprints = {name: footprint_of(name, model) for name, model in models_of(pipeline).items()}
    return {0: max(least_room(footprints, name) + footprints[name].activations for name in footprints)}


def streamed(pipeline, name="transformer"):
    return report(pipeline).components[name].streamed_bytes


def assert_same(resident, pipeline, **changes):
    expected = draw(resident, **changes)
    assert torch.equal(draw(pipeline, **changes), expected)
    return expected


@contextlib.contextmanager
def hard_cap(size):
    """On a GPU, the allocator gives no more than this beyond what it has given."""
    if not torch.cuda.is_available():
        yield
        return
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def members_of(pipeline):
    return list(filter(None, map(member_of, models_of(pipeline).values())))


def hooks(pipeline):
    modules = (module for model in models_of(pipeline).values() for module in model.modules())
    return [value for module in modules for value in vars(module).values() if "placement" in type(value).__module__]
