"""Online FP8 and GGUF for plain diffusers pipelines. Importing the package registers both backends."""

from . import miniature
from .export import export_gguf
from .hosts import patches as _patches
from .hosts.configs import FP8Config, GGUFConfig
from .hosts.spec import pipeline_config
from .quality import compare
from .report import report

__all__ = ["FP8Config", "GGUFConfig", "compare", "export_gguf", "miniature", "pipeline_config", "report"]

_patches.install()
