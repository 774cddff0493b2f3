import diffusers
import torch

from diffusers_omni_quant import miniature, pipeline_config, report
from diffusers_omni_quant.hosts.models import models_of
from diffusers_omni_quant.placement.budget import least_room
from diffusers_omni_quant.placement.homes import layout_of


def load(spec="int8", folder=miniature.PATH, **options):
    quantization = {"quantization_config": pipeline_config(spec)} if spec else {}
    options.setdefault("dtype", torch.float32)
    return diffusers.DiffusionPipeline.from_pretrained(folder, **quantization, **options)


def tight(pipeline):
    """Limits under which every model has to stream nearly all that it can."""
    layouts = {name: layout_of(name, model) for name, model in models_of(pipeline).items()}
    return {0: max(least_room(layouts, name) + layouts[name].reserve for name in layouts)}


def streamed(pipeline, name="transformer"):
    return report(pipeline).components[name].streamed_bytes


def hooks(pipeline):
    modules = (module for model in models_of(pipeline).values() for module in model.modules())
    return [value for module in modules for value in vars(module).values() if "placement" in type(value).__module__]
