"""VAEs. Their files count blocks in other ways than diffusers, so the rules are made from the model's own names."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping

from .family import Family, Rule, rules

Substitutions = Mapping[str, str | Callable[[re.Match[str]], str]]


def _substituted(names: Collection[str], substitutions: Substitutions) -> Iterator[Rule]:
    """`substitutions` lead from the model's names to the file's, in order."""
    for name in names:
        published = name
        for pattern, replacement in substitutions.items():
            published = re.sub(pattern, replacement, published)
        if published != name:
            yield Rule((published,), (name,))


def _count(names: Collection[str], path: str) -> int:
    return len({name.removeprefix(path).partition(".")[0] for name in names if name.startswith(path)})


_LDM_ENCODER = {
    r"down_blocks\.(\d+)\.resnets": r"down.\1.block",
    r"down_blocks\.(\d+)\.downsamplers\.0": r"down.\1.downsample",
    "conv_shortcut": "nin_shortcut",
}


def _ldm(names: Collection[str]) -> Iterator[Rule]:
    last = _count(names, "decoder.up_blocks.") - 1
    return _substituted(
        names,
        {
            **_LDM_ENCODER,
            r"up_blocks\.(\d+)\.resnets": lambda match: f"up.{last - int(match[1])}.block",
            r"up_blocks\.(\d+)\.upsamplers\.0": lambda match: f"up.{last - int(match[1])}.upsample",
            r"mid_block\.resnets\.(\d+)": lambda match: f"mid.block_{int(match[1]) + 1}",
            r"mid_block\.attentions\.0": "mid.attn_1",
            "group_norm": "norm",
            r"to_out\.0": "proj_out",
            r"\.to_": ".",
            "conv_norm_out": "norm_out",
            "^quant_conv": "encoder.quant_conv",
            "^post_quant_conv": "decoder.post_quant_conv",
        },
    )


def _wan(names: Collection[str]) -> Iterator[Rule]:
    """A resampler is numbered as one more block of its level. Wan 2.1 numbers all the levels' blocks through."""
    down, up = (_count(names, f"{stack}.0.resnets.") for stack in ("encoder.down_blocks", "decoder.up_blocks"))

    def in_decoder(match: re.Match[str]) -> str:
        level, block = int(match[1]), int(match[2] or up)
        return f"upsamples.{level}.upsamples.{block}" if down else f"upsamples.{level * (up + 1) + block}"

    return _substituted(
        names,
        {
            r"\.(norm|conv)([12])\.": lambda match: f".residual.{_WAN_RESIDUAL[match[1] + match[2]]}.",
            "conv_shortcut": "shortcut",
            r"up_blocks\.(\d+)\.(?:resnets\.(\d+)|upsamplers\.0|upsampler)": in_decoder,
            r"down_blocks\.(\d+)\.resnets": r"downsamples.\1.downsamples",
            r"down_blocks\.(\d+)\.downsampler": rf"downsamples.\1.downsamples.{down}",
            "down_blocks": "downsamples",
            r"mid_block\.resnets\.(\d+)": lambda match: f"middle.{2 * int(match[1])}",
            r"mid_block\.attentions\.0": "middle.1",
            "conv_in|^quant_conv": "conv1",
            "^post_quant_conv": "conv2",
            "norm_out": "head.0",
            "conv_out": "head.2",
        },
    )


def _ltx2(names: Collection[str]) -> Iterator[Rule]:
    """The middle, the levels and the resamplers are one list."""
    levels = _count(names, "encoder.down_blocks.")
    return _substituted(
        names,
        {
            r"down_blocks\.(\d+)(\.downsamplers\.0)?": lambda m: f"down_blocks.{2 * int(m[1]) + bool(m[2])}",
            r"up_blocks\.(\d+)(\.upsamplers\.0)?": lambda m: f"up_blocks.{2 * int(m[1]) + 2 - bool(m[2])}",
            r"encoder\.mid_block": f"encoder.down_blocks.{2 * levels}",
            r"decoder\.mid_block": "decoder.up_blocks.0",
            "resnets": "res_blocks",
        },
    )


_WAN_RESIDUAL = {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}
_LTX2_STATISTICS = rules({"mean-of-means": "latents_mean", "std-of-means": "latents_std"}, "per_channel_statistics.")
_H3_BLOCK = ("decoder.transformer_blocks.#.",) * 2
_IN_THE_CONFIG = ("^latents_mean", "^latents_std")

FAMILIES = (
    Family(
        name="FLUX.1 or Stable Diffusion VAE",
        models=("AutoencoderKL",),
        markers=(("decoder.mid.attn_1.q.weight",), ("decoder.mid_block.attentions.0.group_norm.weight",)),
        rules_for=_ldm,
    ),
    Family(
        name="FLUX.2 VAE",
        models=("AutoencoderKLFlux2",),
        markers=(("bn.running_mean", "decoder.conv_in.weight"),),
        rules_for=_ldm,
    ),
    Family(
        name="Wan or Qwen-Image VAE",
        models=("AutoencoderKLWan", "AutoencoderKLQwenImage", "AutoencoderKLQwenImage21"),
        markers=(("decoder.middle.1.to_qkv.weight",), ("decoder.mid_block.attentions.0.norm.gamma",)),
        rules_for=_wan,
    ),
    Family(
        name="LTX-2 VAE",
        models=("AutoencoderKLLTX2Video",),
        markers=(("decoder.up_blocks.0.res_blocks.0.conv1.conv.weight",),),
        rules=_LTX2_STATISTICS,
        rules_for=_ltx2,
        surplus=("^per_channel_statistics",),
    ),
    Family(
        name="LTX-2 audio VAE",
        models=("AutoencoderKLLTX2Audio",),
        markers=(("decoder.mid.block_1.conv1.conv.weight", "per_channel_statistics.std-of-means"),),
        rules=_LTX2_STATISTICS,
        surplus=("^per_channel_statistics",),
    ),
    Family(
        name="MiniMax-H3 VAE",
        models=("AutoencoderKLMiniMaxH3", "AutoencoderKLMiniMaxH3Image"),
        markers=(("decoder.register_tokens", "decoder.transformer_blocks.0.scale1"),),
        rules=(
            *rules({"decoder.x_embedder": "decoder.proj_in"}),
            *rules({"attn.to_qkv": ("attn.to_q", "attn.to_k", "attn.to_v")}, *_H3_BLOCK, layout="qkv_by_head"),
            *rules({"ff.w1": "ff.net.0.proj"}, *_H3_BLOCK, layout="swapped_halves"),
            *rules({"attn.to_out": "attn.to_out.0", "ff.w2": "ff.net.2"}, *_H3_BLOCK),
        ),
        rules_for=lambda names: _substituted(names, _LDM_ENCODER),
        surplus=(*_IN_THE_CONFIG, "^decoder.mask_token"),
    ),
    Family(
        name="MiniMax-H3 audio VAE",
        models=("AutoencoderKLMiniMaxH3Audio",),
        markers=(("dec_in_proj.weight", "mean_proj.weight"),),
        surplus=_IN_THE_CONFIG,
    ),
)
