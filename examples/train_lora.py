"""Trains a LoRA for FLUX.2 or FLUX.2 klein on a quantized model, which is streamed if it does not fit the GPU.

    python examples/train_lora.py my-pictures my-lora --model black-forest-labs/FLUX.2-klein-base-4B

Each picture has its caption beside it: cat.jpg and cat.txt. `pipe.load_lora_weights("my-lora")` loads the result,
into a quantized pipeline or a dense one. Ctrl-C stops early. What has been learned is saved, also after an error.
"""

import argparse
import json
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline
from diffusers.training_utils import cast_training_params
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image, ImageOps
from tqdm import tqdm

from diffusers_omni_quant import pipeline_config

Example = dict[str, torch.Tensor]
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")


def read_captions(folder: Path) -> dict[Path, str]:
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES and path.name[0] != ".")
    if not paths:
        raise ValueError(f"{folder} holds no picture that ends in {', '.join(SUFFIXES)}")
    captions = {}
    for path in paths:
        try:
            Image.open(path).load()  # A damaged picture fails now, before the model is loaded.
            caption = path.with_suffix(".txt").read_bytes()
            captions[path] = caption.decode(json.detect_encoding(caption)).strip()  # UTF-8, 16 or 32.
        except (OSError, UnicodeError) as error:
            raise ValueError(f"{path} or its caption {path.stem}.txt cannot be read: {error}") from error
    return captions


@torch.no_grad()
def encode(pipe: Any, captions: dict[Path, str], resolution: int) -> list[Example]:
    """Each picture keeps its proportions, and is shrunk to at most `resolution` squared pixels."""
    prompts = {text: pipe.encode_prompt(text)[0].cpu() for text in tqdm(set(captions.values()), "Captions")}
    examples, unit = [], 2 * pipe.vae_scale_factor
    for path, text in tqdm(captions.items(), "Pictures"):
        picture = ImageOps.exif_transpose(Image.open(path))
        if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
            picture = picture.point(lambda value: value / 257)
        picture = picture.convert("RGBA")
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
        factor = min(resolution / math.sqrt(picture.width * picture.height), 1)
        width, height = (max(int(side * factor) // unit, 1) * unit for side in picture.size)
        pixels = pipe.image_processor.preprocess(ImageOps.fit(picture, (width, height), Image.Resampling.LANCZOS))
        grid = pipe._encode_vae_image(pixels.to(pipe._execution_device, pipe.vae.dtype), None).cpu()
        ids = {"img_ids": pipe._prepare_latent_ids(grid), "txt_ids": pipe._prepare_text_ids(prompts[text])}
        examples.append({"latents": pipe._pack_latents(grid), "encoder_hidden_states": prompts[text], **ids})
    return examples


def flow_loss(model: Any, example: Example, device: torch.device) -> torch.Tensor:
    inputs = {name: tensor.to(device) for name, tensor in example.items()}
    clean = inputs.pop("latents").float()
    noise, sigma = torch.randn_like(clean), (torch.randn(1, device=device) + 1).sigmoid()  # Mostly much noise.
    guidance = torch.ones_like(sigma) if model.config.guidance_embeds else None
    noisy = torch.lerp(clean, noise, sigma).to(model.dtype)
    velocity = model(hidden_states=noisy, timestep=sigma, guidance=guidance, **inputs).sample
    return torch.nn.functional.mse_loss(velocity.float(), noise - clean)


def train(model: Any, examples: list[Example], device: torch.device, options: argparse.Namespace) -> Iterator[int]:
    """Yields the number of steps after each."""
    linear = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear) and "blocks" in name]
    model.requires_grad_(False).add_adapter(LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules=linear))
    cast_training_params(model, torch.float32)
    model.train().enable_gradient_checkpointing()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, options.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    order: list[Example] = []
    mean = 0.0
    with tqdm(range(options.steps), "Training") as progress:
        for step in progress:
            order = order or random.sample(examples, len(examples))
            loss = flow_loss(model, order.pop(), device)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            mean += (loss.item() - mean) / min(step + 1, 50)
            progress.set_postfix(loss=f"{mean:.4f}", refresh=False)
            yield step + 1


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pictures", type=Path, help="the folder of pictures and captions")
    parser.add_argument("out", type=Path, help="the folder for the LoRA")
    parser.add_argument("--model", default="black-forest-labs/FLUX.2-klein-base-4B", help="default: %(default)s")
    parser.add_argument("--quantization", default="int8", help="int8 (the default), fp8, a GGUF type, auto or none")
    parser.add_argument("--steps", type=int, default=1500, help="of one picture each (default: %(default)s)")
    parser.add_argument("--rank", type=int, default=16, help="default: %(default)s")
    parser.add_argument("--learning-rate", type=float, default=2e-4, help="at the start (default: %(default)s)")
    parser.add_argument("--resolution", type=int, default=1024, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if not min(options.steps, options.rank, options.learning_rate, options.resolution) > 0:
        parser.error("the steps, the rank, the learning rate and the resolution must be above zero")
    if any(options.out.glob("*.safetensors")):
        parser.error(f"{options.out} holds weights already")
    dtype = torch.bfloat16 if torch.accelerator.is_available() else torch.float32
    try:
        captions = read_captions(options.pictures)
        settings = {"dtype": dtype, "quantization_config": pipeline_config(options.quantization), "device_map": "auto"}
        options.out.mkdir(parents=True, exist_ok=True)
        pipe = DiffusionPipeline.from_pretrained(options.model, **settings)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not type(pipe).__name__.startswith("Flux2"):
        parser.error(f"{options.model} is a {type(pipe).__name__}, and this script trains FLUX.2")
    examples = encode(pipe, captions, options.resolution)
    random.seed(options.seed)
    torch.manual_seed(options.seed)
    steps = 0
    try:
        for done in train(pipe.transformer, examples, pipe._execution_device, options):
            steps = done
    except KeyboardInterrupt:
        print("Stopped early.")
    finally:
        if steps:
            pipe.save_lora_weights(options.out, transformer_lora_layers=get_peft_model_state_dict(pipe.transformer))
            print(f"Saved {options.out / 'pytorch_lora_weights.safetensors'} after {steps} steps")


if __name__ == "__main__":
    main()
