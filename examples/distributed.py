"""Draw one picture on several GPUs: context parallelism splits the tokens, FSDP2 the packed weights.

  torchrun --nproc-per-node 2 examples/distributed.py black-forest-labs/FLUX.2-dev --context ulysses --shard

Without GPUs, `--shard` alone runs on CPU processes; try it on diffusers_omni_quant/miniature with `--size 64`.
"""

import argparse
import os

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, DiffusionPipeline
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

from diffusers_omni_quant import pipeline_config


def shard(model: nn.Module, mesh: DeviceMesh) -> None:
    """Keep a share of each weight in each process, and gather one block at a time as it runs."""
    if torch.__version__ < (2, 12):
        raise RuntimeError("FSDP2 needs torch 2.12 or later to shard packed weights, which are integer parameters.")
    for block in [module for module in model.modules() if type(module).__name__ in model._no_split_modules]:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)


def split_tokens(transformer: nn.Module, mode: str) -> None:
    if mode == "ring":  # It merges partial results by their log-sum-exp, which the default backend does not return.
        transformer.set_attention_backend("_native_cudnn")
    transformer.enable_parallelism(config=ContextParallelConfig(**{f"{mode}_degree": dist.get_world_size()}))


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a pipeline's folder or Hub name")
    parser.add_argument("--quantization", default="fp8", help="what pipeline_config takes, as text")
    parser.add_argument("--context", choices=("ulysses", "ring"), help="split the tokens between the GPUs")
    parser.add_argument("--shard", action="store_true", help="split the weights between the processes")
    parser.add_argument("--prompt", default="a red circle on blue")
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=28)
    parser.add_argument("--output", default="picture.png")
    options = parser.parse_args(argv)
    if not (options.context or options.shard):
        parser.error("give --context, --shard or both")
    if options.context and not torch.cuda.is_available():
        parser.error("diffusers' context parallelism needs GPUs")
    return options


def generate(options: argparse.Namespace, device: torch.device) -> None:
    config = pipeline_config(options.quantization)
    pipeline = DiffusionPipeline.from_pretrained(options.model, dtype=torch.bfloat16, quantization_config=config)
    if options.shard:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        shard(pipeline.transformer, mesh)
        shard(pipeline.text_encoder, mesh)
    pipeline.to(device)
    if options.context:
        split_tokens(pipeline.transformer, options.context)

    pipeline.set_progress_bar_config(disable=dist.get_rank() != 0)
    (picture,) = pipeline(
        prompt=options.prompt,
        height=options.size,
        width=options.size,
        num_inference_steps=options.steps,
        generator=torch.Generator().manual_seed(0),  # Every process has to start from the same noise.
    ).images
    if dist.get_rank() == 0:
        picture.save(options.output)


def main(argv: list[str] | None = None) -> None:
    options, device = parse(argv), torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)  # Before loading, which quantizes on the current GPU.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        generate(options, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
