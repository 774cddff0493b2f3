"""Random arguments for one forward pass of each benchmarked model, as its pipeline would give them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

Call = dict[str, Any]
SOUND_TOKENS_PER_FRAME = 8


@dataclass
class Sizes:
    """`grid` is the tokens along a picture's side, `text` the prompt's tokens, and `frames` a video's latent frames."""

    batch: int
    grid: int
    text: int
    frames: int
    device: Any
    dtype: torch.dtype

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(self.batch, *shape).to(self.device, self.dtype)

    def integers(self, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(high, shape).to(self.device)

    def time(self) -> torch.Tensor:
        return torch.linspace(0.5, 0.8, self.batch).to(self.device, self.dtype)

    def basic(self, channels: int, *text_shape: int, frames: int = 1) -> Call:
        return {
            "hidden_states": self.normal(frames * self.grid**2, channels),
            "encoder_hidden_states": self.normal(self.text, *text_shape),
            "timestep": self.time(),
        }


def mistral(config: Any, sizes: Sizes) -> Call:
    tokens = sizes.integers(config.text_config.vocab_size, sizes.batch, sizes.text)
    return {"input_ids": tokens, "output_hidden_states": True, "use_cache": False}


def flux(config: Any, sizes: Sizes) -> Call:
    call, axes = sizes.basic(config.in_channels, config.joint_attention_dim), len(config.axes_dims_rope)
    call |= {"txt_ids": sizes.integers(64, sizes.text, axes), "img_ids": sizes.integers(64, sizes.grid**2, axes)}
    if "pooled_projection_dim" in config:
        call["pooled_projections"] = sizes.normal(config.pooled_projection_dim)
    return call | ({"guidance": sizes.time()} if config.get("guidance_embeds") else {})


def z_image(config: Any, sizes: Sizes) -> Call:
    pictures = sizes.normal(16, 1, 2 * sizes.grid, 2 * sizes.grid)
    return {"x": list(pictures), "t": sizes.time(), "cap_feats": list(sizes.normal(sizes.text, config.cap_feat_dim))}


def qwen_image(config: Any, sizes: Sizes) -> Call:
    call = sizes.basic(config.in_channels, config.get("joint_attention_dim") or config.context_in_dim)
    return call | {"img_shapes": [[(1, sizes.grid, sizes.grid)]] * sizes.batch}


def qwen_image21(config: Any, sizes: Sizes) -> Call:
    slots = torch.arange(sizes.text + sizes.grid**2 // 4, device=sizes.device) >= sizes.text
    return qwen_image(config, sizes) | {"img_mask": slots.expand(sizes.batch, -1)}


def krea2(config: Any, sizes: Sizes) -> Call:
    call = sizes.basic(config.in_channels, config.num_text_layers, config.text_hidden_dim)
    return call | {"position_ids": sizes.integers(64, sizes.text + sizes.grid**2, 3)}


def wan(config: Any, sizes: Sizes) -> Call:
    video = sizes.frames, 2 * sizes.grid, 2 * sizes.grid
    call = sizes.basic(1, config.text_dim) | {"hidden_states": sizes.normal(config.in_channels, *video)}
    if "vace_in_channels" in config:
        call["control_hidden_states"] = sizes.normal(config.vace_in_channels, *video)
    return call


def minimax_h3(config: Any, sizes: Sizes) -> Call:
    counts = [sizes.frames * sizes.grid**2, sizes.text, sizes.frames * SOUND_TOKENS_PER_FRAME]
    video, text, audio = torch.arange(sum(counts), device=sizes.device).split(counts)
    tags = torch.arange(3).repeat_interleave(torch.tensor(counts)).to(sizes.device)
    return sizes.basic(4 * config.in_channels, config.text_dim, frames=sizes.frames) | {
        "audio_hidden_states": sizes.normal(len(audio), config.audio_in_channels),
        "timestep": torch.tensor([0.5, 0.8], device=sizes.device),
        "timestep_indices": tags // 2,
        "token_tags": tags,
        "position_ids": sizes.integers(64, len(tags), 3),
        "video_indices": video,
        "audio_indices": audio,
        "text_indices": text,
    }


def ltx2(config: Any, sizes: Sizes) -> Call:
    sound = sizes.frames * SOUND_TOKENS_PER_FRAME
    return sizes.basic(config.in_channels, config.caption_channels, frames=sizes.frames) | {
        "audio_hidden_states": sizes.normal(sound, config.audio_in_channels),
        "audio_encoder_hidden_states": sizes.normal(sizes.text, config.caption_channels),
        "sigma": sizes.time(),
        "num_frames": sizes.frames,
        "height": sizes.grid,
        "width": sizes.grid,
        "audio_num_frames": sound,
    }


def latent_picture(channels: int, text_width: int, sizes: Sizes) -> Call:
    return sizes.basic(1, text_width) | {"hidden_states": sizes.normal(channels, 2 * sizes.grid, 2 * sizes.grid)}


def ideogram4(config: Any, sizes: Sizes) -> Call:
    from diffusers.models.transformers.transformer_ideogram4 import LLM_TOKEN_INDICATOR, OUTPUT_IMAGE_INDICATOR

    count = sizes.text + sizes.grid**2
    tokens = torch.arange(count, device=sizes.device).expand(sizes.batch, -1)
    return {
        "hidden_states": sizes.normal(count, config.in_channels),
        "encoder_hidden_states": sizes.normal(count, config.llm_features_dim),
        "timestep": sizes.time(),
        "position_ids": sizes.integers(64, sizes.batch, count, 3),
        "segment_ids": tokens * 0,
        "indicator": torch.where(tokens < sizes.text, LLM_TOKEN_INDICATOR, OUTPUT_IMAGE_INDICATOR),
    }


def cosmos(config: Any, sizes: Sizes) -> Call:
    call = latent_picture(config.in_channels, config.text_embed_dim, sizes)
    picture = call["hidden_states"][:, :, None]
    return call | {"hidden_states": picture, "padding_mask": torch.zeros_like(picture[:1, 0])}


def unet(config: Any, sizes: Sizes) -> Call:
    """Its pipeline guides in one batch, with prompts of 77 tokens."""
    call = latent_picture(
        config.in_channels, config.cross_attention_dim, replace(sizes, batch=2 * sizes.batch, text=77)
    )
    return {"sample": call.pop("hidden_states"), **call}


def sd3(config: Any, sizes: Sizes) -> Call:
    call = latent_picture(config.in_channels, config.joint_attention_dim, sizes)
    return call | {"pooled_projections": sizes.normal(config.pooled_projection_dim)}


def cogview4(config: Any, sizes: Sizes) -> Call:
    call = latent_picture(config.in_channels, config.text_embed_dim, sizes)
    return call | dict.fromkeys(("original_size", "target_size", "crop_coords"), sizes.normal(2))


def lumina2(config: Any, sizes: Sizes) -> Call:
    mask = torch.ones(sizes.batch, sizes.text, dtype=torch.bool, device=sizes.device)
    return latent_picture(config.in_channels, config.cap_feat_dim, sizes) | {"encoder_attention_mask": mask}


def pixart(config: Any, sizes: Sizes) -> Call:
    return latent_picture(config.in_channels, config.caption_channels, sizes)


def auraflow(config: Any, sizes: Sizes) -> Call:
    return latent_picture(config.in_channels, config.joint_attention_dim, sizes)


# By the start of the model's class name. The first match counts.
MAKERS: dict[str, Callable[[Any, Sizes], Call]] = {
    "Mistral": mistral,
    "Flux": flux,
    "Chroma": flux,
    "ZImage": z_image,
    "QwenImage21": qwen_image21,
    "QwenImage": qwen_image,
    "Krea2": krea2,
    "Wan": wan,
    "MiniMaxH3": minimax_h3,
    "LTX2": ltx2,
    "Ideogram4": ideogram4,
    "Cosmos": cosmos,
    "UNet2D": unet,
    "SD3": sd3,
    "CogView4": cogview4,
    "Lumina2": lumina2,
    "PixArt": pixart,
    "AuraFlow": auraflow,
}


def call_for(model: Any, sizes: Sizes) -> Call:
    return next(make for start, make in MAKERS.items() if type(model).__name__.startswith(start))(model.config, sizes)
