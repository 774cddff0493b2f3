"""Checkpoints of the real architectures with random weights, for the benchmarks.

Every block of a stack has the same weights. A PyTorch file stores those once, so FLUX.2-dev takes 4 GB of disk in
place of 64, while `from_pretrained` still reads, quantizes and holds each block on its own.
"""

import re
from collections.abc import Callable
from pathlib import Path

import diffusers
import torch
import transformers
from accelerate import init_empty_weights

from diffusers_omni_quant import ggml

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def mistral(layers: int = 40, width: int = 5120) -> torch.nn.Module:
    text = {"model_type": "mistral", "hidden_size": width, "intermediate_size": width * 32 // 5, "vocab_size": 131072}
    text |= {"num_hidden_layers": layers, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    config = transformers.Mistral3Config(text_config=text | {"sliding_window": None}, tie_word_embeddings=False)
    return transformers.Mistral3ForConditionalGeneration(config)


def qwen_vl() -> torch.nn.Module:
    text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
    text |= {"num_key_value_heads": 4, "rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]}}
    vision = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
    ids = {"image_token_id": 1, "video_token_id": 2, "vision_start_token_id": 3, "vision_end_token_id": 4}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **ids)
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def umt5() -> torch.nn.Module:
    sizes = {"vocab_size": 256384, "d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    return transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes))


def flux2(double: int, single: int, **changes: object) -> Callable[[], torch.nn.Module]:
    return lambda: diffusers.Flux2Transformer2DModel(num_layers=double, num_single_layers=single, **changes)


def newer(class_name: str, **changes: object) -> Callable[[], torch.nn.Module]:
    """The class is looked up late, since an older diffusers lacks some."""
    return lambda: getattr(diffusers, class_name)(**changes)


def vae() -> torch.nn.Module:
    return diffusers.AutoencoderKLFlux2()


def sdxl(layers: tuple[int, ...] = (1, 2, 10), width: int = 320) -> torch.nn.Module:
    return diffusers.UNet2DConditionModel(
        block_out_channels=(width, 2 * width, 4 * width),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=layers,
        attention_head_dim=tuple(max(width * factor // 64, 1) for factor in (1, 2, 4)),
        cross_attention_dim=2048,
        use_linear_projection=True,
    )


SD35 = {"num_layers": 38, "num_attention_heads": 38, "caption_projection_dim": 2432, "qk_norm": "rms_norm"}

MODELS: dict[str, Callable[[], torch.nn.Module]] = {
    "dev": flux2(8, 48),
    "dev-quarter": flux2(2, 12),
    "klein-4b": flux2(5, 20, num_attention_heads=24, joint_attention_dim=7680, guidance_embeds=False),
    "qwen-image": diffusers.QwenImageTransformer2DModel,
    "z-image": diffusers.ZImageTransformer2DModel,
    "mistral": mistral,
    "flux1": newer("FluxTransformer2DModel", guidance_embeds=True),
    "flux3": newer("Flux3Transformer2DModel"),
    "qwen-image-2.1": newer("QwenImage21Transformer2DModel"),
    "krea2": newer("Krea2Transformer2DModel"),
    # These have no fused blocks.
    "ideogram4": newer("Ideogram4Transformer2DModel"),
    "anima": newer("CosmosTransformer3DModel", num_attention_heads=16, extra_pos_embed_type=None),
    "sdxl": sdxl,
    "sd3.5": newer("SD3Transformer2DModel", **SD35),
    "cogview4": newer("CogView4Transformer2DModel", num_layers=28, num_attention_heads=32, attention_head_dim=128),
    "lumina2": newer("Lumina2Transformer2DModel", cap_feat_dim=2304, axes_lens=(1024, 512, 512)),
    "pixart": newer("PixArtTransformer2DModel", caption_channels=4096, use_additional_conditions=False),
    "auraflow": newer("AuraFlowTransformer2DModel", pos_embed_max_size=9216),
    # These have their real widths and fewer blocks.
    "wan": newer("WanTransformer3DModel", num_layers=8),
    "minimax-h3": newer("MiniMaxH3Transformer3DModel", num_layers=8),
    "ltx2": newer("LTX2VideoTransformer3DModel", num_layers=12),
}


# These run only within their pipelines.
OTHERS: dict[str, Callable[[], torch.nn.Module]] = {
    "qwen-vl": qwen_vl,
    "umt5": umt5,
    "wan-14b": diffusers.WanTransformer3DModel,
    "dev-eighth": flux2(1, 6),
    "small": flux2(5, 20, num_attention_heads=24, joint_attention_dim=3840),
    "mistral-small": lambda: mistral(layers=31, width=1280),
    "mistral-eighth": lambda: mistral(layers=5),
}


def empty(name: str) -> torch.nn.Module:
    with init_empty_weights():
        return (MODELS | OTHERS)[name]()


def first_block(key: str) -> str:
    return re.sub(r"(blocks?|layers|refiner)\.\d+\.", r"\1.0.", key)


def random_values(key: str, shape: torch.Size) -> torch.Tensor:
    values = torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)
    if len(shape) > 1:
        return values.mul_(0.6 * shape[-1] ** -0.5)
    return values.mul_(0.02).add_(0 if key.endswith("bias") else 1)


def filled(model: torch.nn.Module) -> torch.nn.Module:
    """An empty model with random BF16 weights, made on the GPU. It needs no file."""
    torch.manual_seed(0)
    values = {key: random_values(key, tensor.shape) for key, tensor in model.named_parameters()}
    model.load_state_dict(values, strict=False, assign=True)
    return model.to(DEVICE).eval()


def checkpoint(name: str, folder: Path) -> Path:
    """Write the model's BF16 checkpoint into `folder`, unless it is there."""
    model = empty(name)
    is_encoder = isinstance(model, transformers.PreTrainedModel)
    weights = folder / ("pytorch_model.bin" if is_encoder else "diffusion_pytorch_model.bin")
    if not weights.exists():
        model.config.save_pretrained(folder) if is_encoder else model.save_config(folder)
        torch.manual_seed(0)
        shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        distinct = {key: random_values(key, shape).cpu() for key, shape in shapes.items() if key == first_block(key)}
        torch.save({key: distinct[first_block(key)] for key in shapes}, weights)
    return folder


def gguf_file(name: str, ggml_type: str, folder: Path) -> Path:
    """Write the model as a GGUF file with its blocks, and an encoder's token table, in one type."""
    path = folder / f"{name}-{ggml_type}.gguf"
    made: dict[str, torch.Tensor] = {}

    def pending(key: str, shape: torch.Size) -> ggml.PendingTensor:
        packed = len(shape) == 2 and re.search("blocks|layers|embed_tokens|lm_head", key) is not None
        kind = ggml_type if packed else "BF16" if len(shape) == 2 else "F32"

        def produce() -> torch.Tensor:
            if first_block(key) not in made:
                values = random_values(key, shape)
                made[first_block(key)] = (
                    ggml.encode(values, ggml_type) if packed else values.to(ggml.FLOAT_TYPES[kind])
                ).cpu()
            return made[first_block(key)]

        return ggml.PendingTensor(key, kind, tuple(shape), produce)

    if not path.exists():
        torch.manual_seed(0)
        state = empty(name).state_dict().items()
        tensors = [pending(key, tensor.shape) for key, tensor in state if not re.search("vision|projector", key)]
        ggml.write_file(
            path, {"general.architecture": "llama" if name == "mistral" else "flux"}, tensors, overwrite=False
        )
    return path
