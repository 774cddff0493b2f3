"""INT8, FP8 and GGUF for plain diffusers pipelines. Importing the package registers its backends."""

from . import miniature
from .calibration import calibrate
from .comparison import compare
from .export import export_gguf
from .hosts import registering as _registering
from .pipeline import loading as _loading
from .pipeline.in_place import quantize
from .pipeline.placing import fit
from .planning.configs import FP8Config, GGUFConfig, INT8Config
from .planning.spec import pipeline_config
from .reporting.report import report

__all__ = [
    "FP8Config",
    "GGUFConfig",
    "INT8Config",
    "calibrate",
    "compare",
    "export_gguf",
    "fit",
    "miniature",
    "pipeline_config",
    "quantize",
    "report",
]

_registering.install()
_loading.install()
