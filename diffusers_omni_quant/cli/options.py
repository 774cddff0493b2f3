"""Flags that several commands and the server example share, and what they stand for."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any, NoReturn

import torch
from diffusers import DiffusionPipeline

from ..common.errors import InputError, printable
from ..common.sizes import parse_size
from ..common.strict_json import parse_json
from ..comparison.metrics import SMALLEST_SIDE
from ..comparison.prompts import read_prompts
from ..pipeline.arguments import check_text
from ..pipeline.calling import read_picture
from ..pipeline.opening import OFFLOAD_MODES, checked_device, load_pipeline, offloaded
from ..pipeline.running import SEED_LIMIT
from ..placement import best_device
from ..planning.configs import ATTENTIONS, DENSITY
from ..planning.spec import Spec, as_config, with_attention
from .model import add_files, spec_with_files
from .output import MISTAKE

MODEL_HELP = "a pipeline's folder or Hub repository, or its transformer's file"
SETTINGS = (
    "height",
    "width",
    "num_frames",
    "num_inference_steps",
    "guidance_scale",
    "negative_prompt",
    "true_cfg_scale",
)
RESERVED = ("output_type", "return_dict")
USUAL_DTYPE = "bfloat16"
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **kwargs)

    def error(self, message: str) -> NoReturn:
        self.exit(MISTAKE, f"{self.prog}: error: {printable(message)} (see --help)\n")


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def side(text: str) -> int:
    if (pixels := positive_integer(text)) < SMALLEST_SIDE:
        raise argparse.ArgumentTypeError(f"{pixels} is below {SMALLEST_SIDE} pixels")
    return pixels


def number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number")
    return value


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= SEED_LIMIT:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**63 - 1")
    return int(text)


def size(text: str) -> int:
    try:
        return parse_size(int(text) if text.isdecimal() else text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def prompt(text: str) -> str:
    try:
        check_text(text, "This")
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def path(text: str) -> Path:
    return Path(text).expanduser()


def assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    name = name.strip().replace("-", "_")
    try:
        return name, parse_json(value.lower() if value in ("True", "False") else value, name)
    except InputError:  # If the argument takes no text, the check of the call says what is wrong with the JSON.
        return name, value


def add_quantization(parser: argparse.ArgumentParser, several: bool = False) -> None:
    group = parser.add_argument_group("quantization")
    arity: dict[str, Any] = {"action": "extend", "nargs": "+" if several else 1, "dest": "specs", "default": []}
    group.add_argument(
        "--quantization",
        metavar="SPEC",
        help="auto, int8, fp8, gguf (with --gguf-model), a GGUF type such as Q4_K_M, a file, or JSON",
        **arity,
    )
    group.add_argument(
        "--quantization-config",
        "--diffusion-quantization-config",
        metavar="JSON",
        help='the same under other names, as in \'{"text_encoder": "fp8", "transformer": null}\'',
        **arity,
    )
    group.add_argument("--gguf-model", metavar="REF", help="the transformer's GGUF: a path, owner/repo:TYPE or a URL")
    group.add_argument("--attention", choices=ATTENTIONS, help="run long attention in 8 bits, or also skip most of it")
    group.add_argument(
        "--attention-density", type=number, metavar="X", help=f"the share that is not skipped (default: {DENSITY})"
    )
    add_files(parser)


def add_pipeline(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("where it runs")
    group.add_argument("--device", metavar="NAME", help="such as cpu or cuda:1 (default: the best there is)")
    group.add_argument(
        "--offload", choices=OFFLOAD_MODES, help="use diffusers' offloading in place of automatic placement"
    )
    add_memory(parser)
    add_dtype(parser)
    add_lora(parser)
    add_call(parser)


def add_memory(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("memory", "The limits of automatic placement. The default is what is free here.")
    group.add_argument("--gpu-memory", type=size, metavar="SIZE", help="such as 8GiB")
    group.add_argument("--host-memory", type=size, metavar="SIZE", help="for weights that wait in CPU memory")
    group.add_argument("--offload-folder", type=path, metavar="DIR", help="for weights that fit neither limit")


def add_prompts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", type=prompt, action="append", default=[], metavar="TEXT", help="may be repeated")
    parser.add_argument(
        "--prompts-file",
        type=path,
        action="append",
        default=[],
        metavar="FILE",
        help="plain text, a prompt on each line",
    )


def add_call(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the pipeline's call", "Each of these defaults to the pipeline's own value.")
    group.add_argument("--height", type=side, metavar="PIXELS")
    group.add_argument("--width", type=side, metavar="PIXELS")
    group.add_argument(
        "--steps", "--num-inference-steps", dest="num_inference_steps", type=positive_integer, metavar="N"
    )
    group.add_argument("--guidance", "--guidance-scale", dest="guidance_scale", type=number, metavar="X")
    group.add_argument("--frames", dest="num_frames", type=positive_integer, metavar="N", help="of a video")
    group.add_argument("--negative-prompt", type=prompt, metavar="TEXT")
    group.add_argument("--true-cfg-scale", type=number, metavar="X", help="guidance by the negative prompt")
    group.add_argument("--image", type=path, action="append", metavar="FILE", help="an input picture; may be repeated")
    group.add_argument("--mask", type=path, metavar="FILE", help="white where the input picture is to change")
    group.add_argument(
        "--set", type=assignment, action="append", metavar="NAME=VALUE", help="any other argument, as JSON or as text"
    )


def add_lora(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("LoRA", "Both may be repeated, and are paired in their order.")
    group.add_argument(
        "--lora",
        action="append",
        metavar="REF",
        help="a LoRA's file, folder or Hub repository; transformer_2=REF for one expert",
    )
    group.add_argument("--lora-scale", type=number, action="append", metavar="X", help="its strength (default: 1)")


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype", choices=DTYPES, default=USUAL_DTYPE, help="of what is not quantized, and of activations"
    )


def add_seed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=seed, default=0, metavar="N", help="seeds the noise (default: 0)")


def add_out(
    parser: argparse.ArgumentParser, metavar: str, help: str, default: str | None = None, required: bool = True
) -> None:
    help += f" (default: {default})" if default else ""
    parser.add_argument(
        "--out", type=path, metavar=metavar, default=default, required=required and default is None, help=help
    )
    parser.add_argument("--overwrite", action="store_true", help="replace output files that exist")


def specs(options: argparse.Namespace) -> list[Spec]:
    """The settings named on the command line, with `gguf` standing for the file in --gguf-model."""
    reference = options.gguf_model
    typed = options.specs or ([] if reference is None else ["gguf"])
    wants_file = [text.strip().lower() == "gguf" for text in typed]
    if reference is None and any(wants_file):
        raise InputError("--quantization gguf needs --gguf-model. To quantize at load, name a type such as Q4_K_M.")
    if reference is not None and not any(wants_file):
        raise InputError("--gguf-model goes with --quantization gguf. For a mix, put gguf_model in the JSON.")
    from_file = {"method": "gguf", "gguf_model": reference}
    found = [from_file if wanted else text for text, wanted in zip(typed, wants_file, strict=True)]
    attention = {
        name: value for name in ("attention", "attention_density") if (value := vars(options)[name]) is not None
    }
    if attention and not any(map(as_config, found)):
        raise InputError(
            "--attention needs --quantization. For a saved folder, name the method that it was saved with."
        )
    return [with_attention(spec, attention) if attention and as_config(spec) else spec for spec in found]


def single_spec(options: argparse.Namespace) -> Spec | None:
    found = specs(options)
    if len(found) > 1:
        raise InputError("Give one quantization setting. JSON can set each component, and `compare` takes several.")
    return None if not found or as_config(found[0]) is None else found[0]


def prompts(options: argparse.Namespace) -> list[str]:
    return options.prompt + [line for file in options.prompts_file for line in read_prompts(file)]


def memory(options: argparse.Namespace) -> dict[str, Any]:
    """The `max_memory` and `offload_folder` that are given."""
    device, offload = checked_device(getattr(options, "device", None)), getattr(options, "offload", None)
    limits = {device.index or 0: options.gpu_memory, "cpu": options.host_memory}
    given = {
        "max_memory": {key: size for key, size in limits.items() if size is not None},
        "offload_folder": options.offload_folder,
    }
    given = {name: value for name, value in given.items() if value}
    if given and (offload or device.type != best_device().type):
        other = "--offload" if offload else f"--device {device}"
        raise InputError(
            f"--gpu-memory, --host-memory and --offload-folder limit automatic placement, which {other} turns off."
        )
    return given


def settings(options: argparse.Namespace) -> dict[str, Any]:
    """The pipeline's call arguments that the user set."""
    given = {name: value for name in SETTINGS if (value := vars(options)[name]) is not None}
    if pictures := [read_picture(file) for file in options.image or ()]:
        given["image"] = pictures if len(pictures) > 1 else pictures[0]
    if options.mask is not None:
        given["mask_image"] = read_picture(options.mask, is_mask=True)
    for name, value in options.set or ():
        if name in given or name in RESERVED:
            raise InputError(f"--set {name} sets what is set already.")
        given[name] = value
    return given


def lora(options: argparse.Namespace) -> dict[str, Any]:
    if options.lora is None and options.lora_scale is not None:
        raise InputError("--lora-scale needs --lora.")
    scales = options.lora_scale or [1.0] * len(options.lora or ())
    return {"lora": options.lora, "lora_scale": scales[-1:] if len(options.lora or ()) == 1 else scales}


def pipeline(options: argparse.Namespace, call: dict[str, Any]) -> DiffusionPipeline:
    spec, device = spec_with_files(options, single_spec(options)), checked_device(options.device)
    where: dict[str, Any] = {
        "dtype": DTYPES[options.dtype],
        "device": None if options.offload else device,
        "call": call,
    }
    return offloaded(
        load_pipeline(options.model, spec, **where | memory(options) | lora(options)), options.offload, device
    )
