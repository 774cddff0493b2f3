import shlex
from pathlib import Path

import pytest

from diffusers_omni_quant import miniature

MISTAKES = {
    "": "COMMAND",
    "generate MODEL": "--prompt",
    "generate ./absent --prompt a": "no file or folder ./absent",
    "generate MODEL --prompt a --lora absent.safetensors": "no file or folder absent.safetensors",
    "generate MODEL --prompt a --height 4": "below 32 pixels",
    "generate MODEL --prompt a --steps 0": "positive whole number",
    "generate MODEL --prompt a --seed -1": "--seed",
    "generate MODEL --prompt a --guidance nan": "finite",
    "generate MODEL --prompt a --quantization fp9": "fp9",
    "generate MODEL --prompt a --quantization gguf": "needs --gguf-model",
    "generate MODEL --prompt a --quantization fp8 --gguf-model x.gguf": "goes with --quantization gguf",
    "generate MODEL --prompt a --gguf-model kept/mine.gguf": "mine.gguf",
    "generate MODEL --prompt a --quantization fp8 --quantization Q8_0": "one quantization setting",
    "generate MODEL --prompt a --quantization-config {text_encoder:fp8}": "JSON",
    "generate MODEL --prompt a --lora-scale 2": "needs --lora",
    "generate MODEL --prompt a --out a.txt": ".png",
    "generate MODEL --prompt a --out kept/comparison.png": "--overwrite",
    "generate MODEL --prompt a --out kept/mine.gguf/a.png": "not a writable folder",
    "generate MODEL --prompt a --count 2 --out a.png": "Name a folder",
    "generate MODEL --prompt a --count 999999999999": "the limit is",
    "generate MODEL --prompt a --count 2 --seed 9223372036854775807": "last seed",
    "generate MODEL --like kept/comparison.png": "comparison.png",
    "generate MODEL --prompt a --lora transformer_2=kept/mine.gguf": "has only transformer",
    "generate MODEL --prompt a --gpu-memory 1GiB --offload model": "which --offload turns off",
    "compare MODEL --quantization fp8": "--prompt",
    "compare MODEL --prompt a": "--quantization",
    "compare MODEL --prompts-file absent.txt --quantization fp8": "absent.txt",
    "demo --out kept": "--overwrite",
    "quantize MODEL --out new": "--quantization",
    "quantize MODEL --quantization fp9 --out new": "fp9",
    "quantize MODEL --quantization fp8 --out new.gguf": "GGUF type",
    "quantize MODEL --quantization Q8_0 --out kept/mine.gguf": "--overwrite",
    "quantize MODEL --quantization fp8 --out kept --overwrite": "never overwritten",
    "quantize MODEL --size 3MiB --out new": "go with --calibrate",
    "quantize MODEL --quantization Q4_K --steps 2 --out new": "go with --calibrate",
    "quantize MODEL --calibrate --out new": "either a type",
    "quantize MODEL --calibrate --quantization Q4_K --size 3MiB --out new": "either a type",
    "quantize MODEL --calibrate --quantization int8 --out new": "GGUF type",
    "quantize MODEL --calibrate absent.txt --size 3MiB --out new": "absent.txt",
    "quantize MODEL --calibrate --size 1MiB --out new.gguf": "The smallest size is",
    "quantize MODEL --calibrate --size 3MiB --out kept/mine.gguf": "--overwrite",
    "quantize MODEL --quantization Q8_0 --dtype float16 --out new.gguf": "keeps the checkpoint's dtype",
    "generate MODEL --prompt a --device cuda:99": "choose from cpu",
    "generate MODEL --prompt caf\udce9": "not UTF-8",
    "compare MODEL --prompt caf\udce9 --quantization fp8": "not UTF-8",
    "generate MODEL --prompt a --height 100000": "8192",
    "generate MODEL --prompt a --set width=100000": "8192",
    "generate MODEL --prompt a --set num_inference_steps=many": "takes a whole number, not 'many'",
    "generate MODEL --prompt a --set max_sequence_length=1.5": "takes a whole number",
    "generate MODEL --prompt a --set max_sequence_length=null": "takes a whole number",
    "generate MODEL --prompt a --set guidance_scale=true": "takes a number",
    "generate MODEL --prompt a --set guidance_scale=NaN": "finite",
    "generate MODEL --prompt a --set sigmas=1": "a JSON list (each item a number)",
    "generate MODEL --prompt a --set 'sigmas=[1 /* first */]'": "comment",
    "generate MODEL --prompt a --set text_encoder_out_layers=[10,20,32]": "3 numbers up to 31",
    "generate MODEL --prompt a --set text_encoder_out_layers=[10,20]": "3 numbers up to 31",
    "generate MODEL --prompt a --set latents=[1]": "Tensor",
    "compare MODEL --prompt a --quantization fp8 --set height=tall": "whole number",
    """quantize MODEL --quantization '{"transformer": "fp8", "vea": null}' --out a.safetensors""": "'vae'",
    """quantize MODEL --quantization '{"transformer": null, "default": "fp8"}' --out a.safetensors""": "quantize none",
    """quantize MODEL --quantization '{"method": "Q8_0", "ignored_layers": "to_z"}' --out a.gguf""": "matches no layer",
    "generate MODEL --prompt a --set num_images_per_prompt=0": "at least 1",
    "generate MODEL --prompt a --fps 8": "is for video",
    "inspect kept/mine.gguf": "mine.gguf",
    "inspect MODEL --gpu-memory lots": "lots",
}


@pytest.mark.parametrize(("command", "cause"), MISTAKES.items(), ids=map(ascii, MISTAKES))
def test_a_mistake_is_one_line_and_changes_no_file(omni_quant, command, cause):
    Path("kept").mkdir()
    kept = {Path("kept/comparison.png"), Path("kept/mine.gguf")}
    for path in kept:
        path.write_text("mine")

    outcome = omni_quant(*(miniature.PATH if word == "MODEL" else word for word in shlex.split(command)))

    (error,) = [line for line in outcome.err.splitlines() if line.startswith("omni-quant")]
    assert (outcome.code, outcome.out) == (2, "") and cause in error and outcome.err.endswith(error + "\n")
    assert set(Path().rglob("*")) == {Path("kept"), *kept}
    assert all(path.read_text() == "mine" for path in kept)
