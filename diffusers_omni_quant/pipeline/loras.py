"""The LoRAs that a command or `compare` names, each with its scale and perhaps its expert."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..common.errors import InputError, printable
from ..hosts.refusals import refusals_as_mistakes

Source = str | os.PathLike[str]

_FOR_ONE_EXPERT = re.compile(r"(?P<expert>\w*transformer\w*)=(?P<source>.+)", re.DOTALL)
_NAMES_AN_EXPERT = re.compile(r"(high|low)[\W_]?noise", re.IGNORECASE)


class Lora(NamedTuple):
    source: Source
    scale: float
    expert: str | None = None
    """The one transformer that it is for."""


def scaled_loras(lora: Source | Sequence[Source] | None, scale: float | Sequence[float]) -> list[Lora]:
    """`transformer_2=REF` names an expert, unless a file has that name."""
    sources = [] if lora is None else [lora] if isinstance(lora, str | os.PathLike) else list(lora)
    scales = list(scale) if isinstance(scale, Sequence) else [scale] * len(sources)
    if len(scales) != len(sources):
        raise InputError(f"There are {len(sources)} LoRAs and {len(scales)} scales. Give one scale for each, or none.")
    return list(map(_parsed, sources, scales))


def _parsed(source: Source, scale: float) -> Lora:
    match = _FOR_ONE_EXPERT.fullmatch(source) if isinstance(source, str) and not os.path.lexists(source) else None
    # A shell expands no tilde after the equals sign.
    return Lora(os.path.expanduser(match["source"]), scale, match["expert"]) if match else Lora(source, scale)  # noqa: PTH111


def check_experts(loras: Sequence[Lora], denoisers: Sequence[str]) -> None:
    if unknown := next((lora.expert for lora in loras if lora.expert not in (None, *denoisers)), None):
        raise InputError(f"A LoRA is named for {unknown}, and the pipeline has only {' and '.join(denoisers)}.")


@refusals_as_mistakes()
def add_loras(pipe: Any, loras: Sequence[Lora], local_files_only: bool) -> None:
    names = [f"lora_{index}" for index in range(len(loras))]
    for name, lora in zip(names, loras, strict=True):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Already found a `peft_config`")  # Several adapters are what was asked.
            _load(pipe, lora, name, local_files_only)
    if loras:
        pipe.set_adapters(names, [lora.scale for lora in loras])


def _load(pipe: Any, lora: Lora, adapter: str, local_files_only: bool) -> None:
    if not hasattr(pipe, "load_lora_weights"):
        raise InputError(f"{type(pipe).__name__} takes no LoRA.")
    path, has_two = Path(lora.source), getattr(pipe, "transformer_2", None) is not None
    source, name = (path.parent, path.name) if path.is_file() else (lora.source, None)
    if has_two and lora.expert is None and _NAMES_AN_EXPERT.search(path.name):
        remedy = "Write transformer=REF for the high-noise one, and transformer_2=REF for the low-noise one."
        warnings.warn(printable(f"The LoRA {path.name} goes into both experts. {remedy}"), stacklevel=2)
    options = {"weight_name": name, "adapter_name": adapter, "local_files_only": local_files_only}
    for expert in [lora.expert] if lora.expert else ["transformer", "transformer_2"][: 1 + has_two]:
        pipe.load_lora_weights(
            os.fspath(source), **options, **{f"load_into_{expert}": True} if expert != "transformer" else {}
        )
    # diffusers only warns when no key of a LoRA fits the model, and ignores an expert that it does not know.
    holders = [component for component, names in pipe.get_list_adapters().items() if adapter in names]
    if not holders or lora.expert not in (None, *holders):
        raise InputError(f"No layer of {lora.expert or type(pipe).__name__} matches the LoRA {lora.source}.")
