"""Writes a transformer as one file with its original tensor names, for other programs."""

from .comfy_file import export_safetensors
from .gguf_file import export_gguf

__all__ = ["export_gguf", "export_safetensors"]
