"""The parts of a text encoder that are not loaded: those a file lacks, and those `trim=True` drops."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from pathlib import Path

from .blueprint import Blueprint


def _because(modules: Iterable[str | None], reason: str) -> dict[str, str]:
    return dict.fromkeys(filter(None, modules), reason)


def _from_layer(blueprint: Blueprint, first: int) -> list[str | None]:
    later = blueprint.decoder_layers[first:]
    return [*later, blueprint.find("norm"), blueprint.find("lm_head")] if later else []


def trimmed(blueprint: Blueprint, pipeline: str) -> dict[str, str]:
    """What the plain text-to-image call of the pipeline class `pipeline` never reads."""
    if not blueprint.decoder_layers:
        return {}
    reads = blueprint.family.last_state_read
    known = [start for start in reads if pipeline.startswith(start)]
    # Hidden state k is the output of layer k - 1, and there is one more state than there are layers.
    last_state = reads[max(known, key=len)] if known else -1
    first_unread = last_state if last_state >= 0 else len(blueprint.decoder_layers) + 1 + last_state
    unread = [*_from_layer(blueprint, first_unread), *map(blueprint.find, ("lm_head", *blueprint.family.vision))]
    return _because(unread, "a part that trim=True left out. Load the model again without trim.")


def lacking(blueprint: Blueprint, tensor_names: Collection[str], file: str) -> dict[str, str]:
    """Whole parts that published files leave out. Anything else that is missing is an error."""
    family, source = blueprint.family, Path(file).name

    def in_file(module: str) -> bool:
        return any(name.startswith(module + ".") for name in tensor_names)

    unseen = [name for name in map(blueprint.find, family.vision) if name and not in_file(name)]
    remedy = (
        "It is in the model's mmproj file: put that beside this one, or name it with GGUFConfig(mmproj=...)."
        if family.has_mmproj
        else "To read images, quantize the original checkpoint at load instead of naming a file."
    )
    absent = _because(unseen, f"a part that is not in {source}. {remedy}")

    ends: list[str | None] = []
    if family.may_lack_last_layers:
        present = [index for index, layer in enumerate(blueprint.decoder_layers) if in_file(layer)]
        ends = _from_layer(blueprint, present[-1] + 1) if present else []
    head = blueprint.find("lm_head")
    if head and not in_file(head) and f"{head}.weight" not in blueprint.ties:
        ends.append(head)
    return absent | _because(ends, f"a part that is not in {source}. Use a file of the whole language model.")
