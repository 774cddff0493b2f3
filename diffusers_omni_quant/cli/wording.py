"""The library's messages name Python's arguments. On the command line they name the flags that stand for those."""

from __future__ import annotations

import re

_CALL_FLAGS = {
    "guidance_scale": "--guidance",
    "image": "--image",
    "mask_image": "--mask",
    "negative_prompt": "--negative-prompt",
    "num_frames": "--frames",
    "num_inference_steps": "--steps",
    "true_cfg_scale": "--true-cfg-scale",
}
# Whole phrases, so that a path or a prompt with such a word in it stays as it is.
_PHRASES = {
    r"\b([Rr]aise) max_memory( with fit\(\))?": r"\1 --gpu-memory",
    r"\bGive (fit\(\) )?an offload_folder": "Raise --host-memory or give --offload-folder",
    r"\boffload_folder (cannot be|needs) ": r"--offload-folder \1 ",
    r"\bquant_type, such as '(\w+)'": r"type, such as --quantization \1",
    r"\bsuch as quant_type='(\w+)'": r"such as --quantization \1",
    r"\bwith dtype=torch\.": "with --dtype ",
    r"\bwith the config's weights=": "with --file NAME=REF",
    r"\bwith GGUFConfig\(mmproj=\.\.\.\)": 'with "mmproj" in --quantization-config',
    **{rf"\btakes no '{name}' argument\..*": f"takes no {flag}." for name, flag in _CALL_FLAGS.items()},
    **{rf"\b(ignores|unless) {name}\b": rf"\1 {flag}" for name, flag in _CALL_FLAGS.items()},
}


def in_flags(message: str) -> str:
    for phrase, replacement in _PHRASES.items():
        message = re.sub(phrase, replacement, message)
    return message
