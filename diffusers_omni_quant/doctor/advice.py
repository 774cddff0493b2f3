"""From the findings to the setting to use, or to what to install."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from .checks import FAILED, WRONG

_WORTHWHILE = 1.1  # Times BF16's speed. Also what FP8 must gain on INT8, which has under half its error.
_REPORT = "send the output of `omni-quant doctor --json` with a bug report"


def _speeds(rows: list[dict[str, Any]]) -> dict[str, float]:
    return {row["name"]: row["speed"] or 0.0 for row in rows}


def _setting(found: Mapping[str, Any]) -> tuple[str, str]:
    speeds = _speeds(found["products"])
    best = "FP8" if speeds["FP8"] > _WORTHWHILE * speeds["INT8"] else "INT8"
    if speeds[best] < _WORTHWHILE:
        return "Q8_0", 'No 8-bit product was faster here, so this only saves memory. "Q4_K_M" saves more.'
    reason = f"Its layers ran {speeds[best]:.1f} times as fast as {found['products'][0]['name']}."
    if _speeds(found["attention"])["8-bit"] >= _WORTHWHILE:
        reason += ' For video and large pictures, add attention="int8".'
    return best.lower(), reason


def _remedies(found: Mapping[str, Any]) -> Iterator[str]:
    system, versions = found["system"], found["versions"]
    causes = " ".join([*found["notes"], *found["errors"]])
    if found["gpu"] is None and system["has_unused_nvidia_driver"]:
        remedy = "Update the driver" if versions["cuda"] else "Install a CUDA build of torch, from pytorch.org"
        yield f"This machine has NVIDIA's driver, and torch finds no GPU. {remedy}."
    elif found["device"] == "cuda" and versions["triton"] is None:
        package = "triton-windows" if system["name"] == "Windows" else "triton"
        yield f"Install Triton, in the release that goes with your torch: pip install {package}"
    elif re.search(r"C compiler|Python\.h|\b(gcc|clang|cc)\b|CalledProcessError", causes):
        yield "Install a C compiler and Python's headers, which Triton builds with: apt install gcc python3-dev"
    elif causes or any(kernel["status"] == FAILED for kernel in found["kernels"]):
        yield f"Not everything ran. Upgrade torch and Triton, and if that does not help, {_REPORT}."
    if found["bus"] is not None and not found["bus"]["pins"]:
        yield "Memory does not pin, so streaming is slow. Choose a type that fits the GPU."


def advice_for(found: Mapping[str, Any]) -> dict[str, Any]:
    if any(kernel["status"] == WRONG for kernel in found["kernels"]):
        warning = f"Do not trust a quantized model here. Try another release of torch and Triton, and {_REPORT}."
        return {"is_right": False, "setting": None, "advice": [warning]}
    setting, reason = _setting(found)
    use = f'Use pipeline_config("{setting}") with device_map="auto". {reason}'
    return {"is_right": True, "setting": setting, "advice": [use, *_remedies(found)]}
