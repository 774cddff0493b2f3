"""Faster forwards for what takes a VAE's time: residual blocks, convolutions, norms, upsamplers."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ...kernels.pixels import transform_pixels
from ..guard import Fusion
from ..steps import project
from .steps import Convolution, channels_first, channels_last, norm_obstacle, norm_of

_CACHED_FRAMES = 2


class _FrameCache:
    """Wan's list of the last frames that each convolution saw, and its cursor."""

    def __init__(self, entries: list[Any] | None, cursor: list[int] | None) -> None:
        self._entries, self._cursor = entries, cursor or [0]

    def history(self) -> torch.Tensor | None:
        return None if self._entries is None else self._entries[self._cursor[0]]

    def keep(self, operand: torch.Tensor) -> None:
        if self._entries is not None:
            last = operand if operand.shape[1] == 1 else operand[:, -_CACHED_FRAMES:].clone()
            self._entries[self._cursor[0]] = channels_first(last)
            self._cursor[0] += 1


def _residual(
    block: Any, hidden_states: torch.Tensor, cache: _FrameCache, causal: bool = True, time: torch.Tensor | None = None
) -> Any:
    """Twice a norm, SiLU and a convolution, and the shortcut. Each bias is added by the pass that follows it.

    `time` has a row for each sample, which joins the first convolution's bias.
    """
    has_shortcut = not isinstance(block.conv_shortcut, nn.Identity | None)
    layers = (block.conv1, block.conv2, block.conv_shortcut)[: 2 + has_shortcut]
    convolutions, norms = [Convolution.of(layer, causal) for layer in layers], (block.norm1, block.norm2)
    if obstacle := next(filter(None, (*map(Convolution.obstacle, convolutions), *map(norm_obstacle, norms))), None):
        return obstacle
    if "nonlinearity" in block._modules and type(block.nonlinearity) is not nn.SiLU:
        return "the activation is not SiLU"
    x = hidden = channels_last(hidden_states)
    bias = shortcut_bias = None
    for norm, convolution in zip(norms, convolutions, strict=False):
        hidden = convolution.operand(hidden, norm_of(norm, hidden, bias), cache.history())
        cache.keep(hidden)
        hidden, bias = convolution(hidden), convolution.layer.bias
        if time is not None:
            bias, time = time if bias is None else time + bias, None
    if "norm3" in block._modules:
        x = block.norm3(x)
    if has_shortcut:
        x, shortcut_bias = convolutions[2](convolutions[2].operand(x)), convolutions[2].layer.bias
    return channels_first(transform_pixels(hidden, bias, x, None, shortcut_bias), hidden_states.ndim)


def picture_block(block: Any, input_tensor: torch.Tensor, temb: Any = None, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or block.up or block.down or block.output_scale_factor != 1:
        return "the block resamples, or scales its output"
    if temb is not None:
        if block.time_emb_proj is None or block.time_embedding_norm != "default":
            return "the time embedding is not a projected bias"
        temb = project((temb if block.skip_time_act else block.nonlinearity(temb))[None], block.time_emb_proj)[0][0]
    return _residual(block, input_tensor, _FrameCache(None, None), time=temb)


def cached_block(block: Any, x: torch.Tensor, feat_cache: Any = None, feat_idx: Any = None) -> Any:
    cache = _FrameCache(feat_cache, feat_idx)
    if isinstance(block.conv1, nn.Conv2d) and (x.shape[2] > 1 or cache.history() is not None):
        return "it takes one frame"
    return _residual(block, x, cache)


def video_block(block: Any, inputs: torch.Tensor, temb: Any = None, generator: Any = None, causal: bool = True) -> Any:
    if block.scale_shift_table is not None or block.per_channel_scale1 is not None:
        return "the block is conditioned, or adds noise"
    return _residual(block, inputs, _FrameCache(None, None), causal)


def plain_block(block: Any, hidden_states: torch.Tensor) -> Any:
    return _residual(block, hidden_states, _FrameCache(None, None))


def cached_convolution(module: Any, x: torch.Tensor, cache_x: torch.Tensor | None = None, causal: bool = True) -> Any:
    convolution = Convolution.of(module, causal)
    if isinstance(module, nn.Conv2d) and x.ndim == 5 and (x.shape[2] > 1 or cache_x is not None):
        return "it takes one frame"
    return convolution.obstacle() or channels_first(
        convolution.with_bias(convolution(convolution.operand(channels_last(x), None, cache_x))), x.ndim
    )


def torch_convolution(module: Any, input: torch.Tensor) -> Any:
    return cached_convolution(module, input)


def video_convolution(module: Any, hidden_states: torch.Tensor, causal: bool = True) -> Any:
    return cached_convolution(module, hidden_states, None, causal)


def norm(module: Any, x: torch.Tensor, channel_dim: int | None = None) -> Any:
    if obstacle := norm_obstacle(module):
        return obstacle
    pixels = channels_last(x)
    _, scale, shift, eps = norm_of(module, pixels)
    return channels_first(transform_pixels(pixels, None, None, scale, shift, eps), x.ndim)


def _doubled(x: torch.Tensor) -> torch.Tensor:
    return channels_first(transform_pixels(channels_last(x), zoom=2), 4)


def nearest(module: Any, x: torch.Tensor) -> Any:
    return _doubled(x) if (module.scale_factor, module.mode) == ((2, 2), "nearest-exact") else "it does not double"


def upsampler(module: Any, hidden_states: torch.Tensor, output_size: Any = None, *args: Any, **kwargs: Any) -> Any:
    is_plain = module.interpolate and module.use_conv and module.name == "conv" and not module.use_conv_transpose
    if args or kwargs or output_size is not None or module.norm is not None or not is_plain:
        return "it does more than double and convolve"
    convolution = Convolution.of(module.conv)
    return convolution.obstacle() or channels_first(
        convolution.with_bias(convolution(convolution.operand(channels_last(_doubled(hidden_states))))), 4
    )


def channels_to_pixels(module: Any, x: torch.Tensor, first_chunk: bool = False) -> Any:
    """The shortcut around an upsampler, which spreads a pixel's channels over the pixels that it becomes."""
    frames, sides = module.factor_t, module.factor_s
    spread = channels_last(x).repeat_interleave(module.repeats, 4).unflatten(4, (-1, frames, sides, sides))
    spread = spread.permute(0, 1, 5, 2, 6, 3, 7, 4)
    if first_chunk and x.shape[2] == 1:
        spread, first_chunk = spread[:, :, -1:], False
    out = spread.contiguous().flatten(5, 6).flatten(3, 4).flatten(1, 2)
    return channels_first(out[:, frames - 1 :] if first_chunk else out)


def _rule(name: str, forward: Any, fingerprints: tuple[str, ...], *inner: str) -> Fusion:
    """`inner` names the classes within it, whose work it also does."""
    return Fusion(name, forward, tuple(f"{each}.forward" for each in (name, *inner)), fingerprints)


def _cached_rules(prefix: str, blocks: tuple[str, ...], convolutions: tuple[str, ...]) -> tuple[Fusion, ...]:
    return (
        _rule(f"{prefix}ResidualBlock", cached_block, blocks, f"{prefix}CausalConv3d", f"{prefix}RMS_norm"),
        _rule(f"{prefix}CausalConv3d", cached_convolution, convolutions),
        _rule(f"{prefix}RMS_norm", norm, ("edfac41fad7e",)),
        _rule(f"{prefix}Upsample", nearest, ("03f35d157bc3",)),
    )


_OF_NOTHING = ("e3b0c44298fc",)  # What torch's own layers compute does not change.
RULES = (
    Fusion("Conv2d", torch_convolution, (), _OF_NOTHING),
    Fusion("GroupNorm", norm, (), _OF_NOTHING),
    _rule("ResnetBlock2D", picture_block, ("18c5a2e86116",)),
    _rule("Upsample2D", upsampler, ("f8c8d6bfd5b6", "3c4bb97004f7")),
    *_cached_rules("Wan", ("6b389492f679",), ("8798e1a5875a",)),
    *_cached_rules("QwenImage", ("d580ff3c3b8c",), ("8798e1a5875a",)),
    *_cached_rules("QwenImage21", ("77d82df7dde0",), ("b1195a4bb66d",)),
    _rule("DupUp3D", channels_to_pixels, ("6c05be0888bc",)),
    _rule("QwenImage21DupUp3D", channels_to_pixels, ("6c05be0888bc",)),
    _rule(
        "LTX2VideoResnetBlock3d",
        video_block,
        ("14e4a886ffc4",),
        "LTX2VideoCausalConv3d",
        "PerChannelRMSNorm",
    ),
    _rule("LTX2VideoCausalConv3d", video_convolution, ("a3ab00048e23",)),
    _rule("PerChannelRMSNorm", norm, ("e94f7878241e",)),
    _rule(
        "MiniMaxH3VideoResnetBlock3d",
        plain_block,
        ("a9be07520b23",),
        "MiniMaxH3VideoCausalConv3d",
        "MiniMaxH3VideoGroupNorm",
    ),
    _rule("MiniMaxH3VideoCausalConv3d", video_convolution, ("d608dd2784ba",)),
    _rule("MiniMaxH3VideoGroupNorm", norm, ("b17ff99d0b2c",)),
)
