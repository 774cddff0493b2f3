"""Peak GPU memory while each component of a pipeline runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

Peaks = dict[str, dict[str, int]]


@contextmanager
def stage_peaks(components: Mapping[str, nn.Module]) -> Iterator[Peaks]:
    """Fill a dict of component -> {"allocated", "reserved"} in bytes. It stays empty without CUDA."""
    peaks: Peaks = {}
    running = None

    def enter(name: str, *_: object) -> None:
        nonlocal running
        if running != name:
            running = name
            torch.cuda.reset_peak_memory_stats()

    def leave(name: str, *_: object) -> None:
        stats = torch.cuda.memory_stats_as_nested_dict()
        stage = peaks.setdefault(name, {"allocated": 0, "reserved": 0})
        for kind in stage:
            stage[kind] = max(stage[kind], stats[f"{kind}_bytes"]["all"]["peak"])

    with ExitStack() as hooks:
        if torch.cuda.is_available():
            # Hooks go on the children: a VAE's own forward is never called, and under offloading the previous
            # component is still on the GPU when the next one's forward begins.
            for name, component in components.items():
                for child in component.children():
                    hooks.enter_context(child.register_forward_pre_hook(partial(enter, name)))
                    hooks.enter_context(child.register_forward_hook(partial(leave, name)))
        yield peaks
