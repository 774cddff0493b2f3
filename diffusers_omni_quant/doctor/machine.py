"""Describes the machine for a bug report, and keeps its user out of that."""

from __future__ import annotations

import contextlib
import getpass
import importlib.metadata
import os
import platform
import re
import shutil
from pathlib import Path
from typing import Any

import torch

from ..kernels import runtime
from ..placement import total_memory

_PACKAGES = ("diffusers_omni_quant", "diffusers", "transformers", "accelerate", "peft")
_PATH = re.compile(r"""(?<![\w.])(?:[A-Za-z]:|~|-[IL])?[\\/]+[^\s'"`,;()\[\]]+""")


def anonymous(text: str) -> str:
    """A compiler's errors quote paths."""
    with contextlib.suppress(RuntimeError):
        if len(home := str(Path.home())) > 1:  # It may have spaces, which end any other path.
            text = text.replace(home, "~").replace(home.replace("\\", "\\\\"), "~")
    text = _PATH.sub("<path>", text)
    with contextlib.suppress(ImportError, KeyError, OSError):  # A container's user may have no name.
        text = re.sub(rf"\b{re.escape(getpass.getuser())}\b", "<user>", text)
    return text


def _version(package: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=package)), None)


def _gpu(device: torch.device) -> dict[str, Any] | None:
    if device.type != "cuda":
        return None if device.type == "cpu" else {"name": device.type.upper(), "architecture": None, "bytes": None}
    card = torch.cuda.get_device_properties(device)
    architecture = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
    return {"name": card.name, "architecture": architecture, "bytes": card.total_memory}


def describe_machine(device: torch.device) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {"cuda": torch.version.cuda or "", "rocm": torch.version.hip or ""}
    versions |= {"triton": getattr(runtime.triton, "__version__", "")}
    versions |= {package: _version(package) or "" for package in _PACKAGES}
    return {
        "system": {
            "name": platform.system(),
            "release": anonymous(platform.release()),
            "machine": platform.machine(),
            "cores": os.cpu_count(),
            "bytes": total_memory(),
            "has_unused_nvidia_driver": shutil.which("nvidia-smi") is not None and not torch.cuda.is_available(),
        },
        "device": device.type,
        "gpu": _gpu(device),
        "versions": {name: version or None for name, version in versions.items()},
    }


def kernel_notes() -> list[str]:
    """Whatever has failed and given way to a slower path, such as one form of a kernel."""
    return list(map(anonymous, runtime.failures()))
