"""Decides whether a pipeline's VAE runs on fused kernels: it follows the denoiser, unless the spec sets it to None."""

from __future__ import annotations

from typing import Any

from ..fusion.vae import fuse_vae, is_known_vae, unfuse_vae
from ..hosts.models import config_of, drop_from_config, is_pipeline, models_of, quantized_models
from ..placement import is_denoiser
from ..planning.spec import is_ours
from .assigning import named_and_default

_LEFT_ALONE = "_omni_quant_left_alone"  # In the VAE's config, so that a saved folder keeps the choice.


def fuse_vaes(pipeline: Any, settings: Any = None) -> None:
    """A VAE that has a config of its own follows that. One that pipelines share follows the last settings given."""
    if not is_pipeline(pipeline):
        return
    denoisers = {name: model for name, model in quantized_models(pipeline).items() if is_denoiser(name, type(model))}
    is_wanted = any(config_of(denoiser).fused for denoiser in denoisers.values())
    named, default = named_and_default(settings) if is_ours(settings) else ({}, None)
    is_told = any(named.get(name, default) for name in denoisers)
    for name, vae in models_of(pipeline).items():
        if not is_known_vae(vae) or config_of(vae) is not None:
            continue
        if name in named and named[name] is None:
            vae.register_to_config(**{_LEFT_ALONE: True})
        elif is_told and _LEFT_ALONE in vae.config:
            drop_from_config(vae, _LEFT_ALONE)
        if vae.config.get(_LEFT_ALONE) or (is_told and not is_wanted):
            unfuse_vae(vae)
        elif is_wanted:
            fuse_vae(vae)
