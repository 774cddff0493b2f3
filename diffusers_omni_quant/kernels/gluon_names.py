"""What Gluon has renamed since Triton 3.6, whose name is the second of each. Importing this needs Triton."""

from triton.experimental.gluon.language import shared_memory_descriptor
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..common.private import private

async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
reinterpret = getattr(shared_memory_descriptor, "reinterpret", None) or private(
    shared_memory_descriptor, "_reinterpret", "the kernels' forms for Hopper"
)
