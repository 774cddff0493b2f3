"""Keeps the layers outside a model's blocks in pinned memory under streamed group offload.

diffusers streams the blocks from pinned memory, but moves the other layers there and back through pageable memory on
every call. In a quantized model those are the dense ones: 1.5 GiB of FLUX.2-dev.
"""

from __future__ import annotations

import functools
from typing import Any

from ...common.private import private

FEATURE = "pinning the layers outside the blocks under group offload"


@functools.cache
def _pinned(group_class: type) -> type:
    class PinnedGroup(group_class):
        def _onload_from_memory(self) -> None:
            # `fuse_lora` may have replaced a dense weight's data since the last call. What is pinned stays.
            self.cpu_param_dict = self._init_cpu_param_dict()
            super()._onload_from_memory()

    return PinnedGroup


def pin_remainder(group: Any, config: Any) -> None:
    """`group` holds what belongs to no block. Its copies stay blocking, since it is needed at once."""
    if not all(private(group, name, FEATURE) for name in ("_onload_from_memory", "_init_cpu_param_dict")):
        return
    if group.modules and group.stream is None and not (config.offload_to_disk_path or config.low_cpu_mem_usage):
        group.__class__, group.stream = _pinned(group.__class__), config.stream
        # diffusers lists a layer's parameters a second time, and would copy them twice.
        in_layers = {parameter for module in group.modules for parameter in module.parameters()}
        group.parameters = [parameter for parameter in group.parameters if parameter not in in_layers]
        group.cpu_param_dict = group._init_cpu_param_dict()
