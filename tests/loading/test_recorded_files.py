"""The layouts of published files, rebuilt small under their real names, and compared tensor by tensor."""

import re
from typing import NamedTuple

import pytest
import torch

from diffusers_omni_quant import GGUFConfig, INT8Config
from diffusers_omni_quant.reporting.preview import describe_file
from tests.support import recorded as r
from tests.support.comfy import comfy_layer
from tests.support.gguf_files import write_gguf
from tests.support.published import _FLUX, _WAN, _Z_IMAGE, config_only, entry, formats, write_safetensors
from tests.support.recorded import DECODER, HEADS, Layout, assert_same, packed, small


def text(size=9):
    return torch.ones(size, dtype=torch.uint8)


def old_fp8(stored):
    """ComfyUI's first convention."""
    stored = {name.replace("weight_scale", "scale_weight"): tensor for name, tensor in stored.items()}
    inputs = {name.replace("scale_weight", "scale_input"): torch.ones(()) for name in stored if "scale_weight" in name}
    return stored | inputs | {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}


def kijai(stored):
    stored = {n: t.reshape(1) if "scale_w" in n else t for n, t in old_fp8(stored).items() if "scale_input" not in n}
    return stored | {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}


def by_row(stored):
    return {n: t.expand(len(stored[n[:-6]])).clone() if n.endswith("_scale") else t for n, t in stored.items()}


def torchao(stored):
    stored = by_row(stored)
    for layer in [name.removesuffix("weight_scale") for name in stored if name.endswith("weight_scale")]:
        stored[f"{layer}_weight_qdata"] = stored.pop(f"{layer}weight")
        stored[f"{layer}_weight_scale"] = stored.pop(f"{layer}weight_scale")[:, None]
    return stored


class File(NamedTuple):
    family: str
    model: tuple
    layout: Layout = Layout()
    format: str | None = "INT8_R64"
    marks: str = "marker"
    extra: dict = {}  # noqa: RUF012 (never changed)
    written: object = dict
    where: str = r"\.\d+\."
    cast: str = "^$"
    """The tensors that are in FP8 with no scale."""


ONE = HEADS | {"num_layers": 1}
FLUX = ONE | {"num_single_layers": 1, "joint_attention_dim": 64}
FLUX1 = ("FluxTransformer2DModel", FLUX | {"pooled_projection_dim": 64, "guidance_embeds": True})
FLUX2 = ("Flux2Transformer2DModel", FLUX | {"guidance_embeds": False})
FLUX3 = ("Flux3Transformer2DModel", r.FLUX3_SIZES | {"flow_map": True})
KREA2, ANIMA = ("Krea2Transformer2DModel", r.KREA2_SIZES), ("CosmosTransformer3DModel", r.ANIMA_SIZES)
IDEOGRAM4 = ("Ideogram4Transformer2DModel", r.IDEOGRAM4_SIZES)
WAN = ("WanTransformer3DModel", ONE | {"text_dim": 64, "ffn_dim": 64})
Z = {"dim": 128, "n_heads": 1, "n_kv_heads": 1, "n_refiner_layers": 1}
Z_IMAGE = ("ZImageTransformer2DModel", Z | {"n_layers": 1, "cap_feat_dim": 64})
CLIP = {key: value for key, value in DECODER.items() if key not in ("head_dim", "num_key_value_heads")}
T5 = {"d_model": 64, "d_ff": 64, "num_layers": 2, "num_heads": 2, "vocab_size": 128, "feed_forward_proj": "gated-gelu"}
QWEN3_5 = (
    "Qwen3_5ForConditionalGeneration",
    {
        "text_config": DECODER
        | {"layer_types": ["linear_attention", "full_attention"]}
        | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
        "vision_config": r.VISION,
    },
)
QWEN2_5_VL = (
    "Qwen2_5_VLForConditionalGeneration",
    {"text_config": r.QWEN3_VL["text_config"], "vision_config": r.VISION | {"intermediate_size": 92}},
)
GEMMA4 = (
    "Gemma4UnifiedForConditionalGeneration",
    {
        "text_config": DECODER | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 32},
        "vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 4, "patch_size": 2},
        "audio_config": {},
    },
)
BFL = Layout(dict(_FLUX), swapped="adaLN")
OLD_VL = Layout({r"^model\.language_model": "model", r"^model\.visual": "visual"})
LIGHTRICKS = Layout(
    {
        r"^model\.language_model": "model",
        r"^model\.embed_vision\.multimodal_embedder": "multi_modal_projector",
        r"^model\.embed_vision": "vision_model",
        r"^model\.embed_audio": "audio_projector",
    },
    lacks="lm_head",
)
BUNDLED = {"tokenizer_json": text(), "hf_asset__chat_template.jinja": text()}
BUNDLED |= {"text_embedding_projection.video_aggregate_embed.weight": torch.ones(32, 64)}
ADAPTER = {"net.llm_adapter.embed.weight": torch.ones(8, 8), "net.pos_embedder.seq": torch.ones(8)}
ADAPTER |= {f"net.pos_embedder.dim_{axis}_range": torch.ones(8) for axis in ("spatial", "temporal")}
MTP = {"mtp.fc.weight": torch.ones(8, 8), "mtp.layers.0.mlp.up_proj.weight": torch.ones(8, 8)}


def z_control(kind, **extra):
    sizes = Z | {"control_layers_places": [0], "control_refiner_layers_places": [0], "control_in_dim": 16}
    return File(
        "Z-Image ControlNet",
        ("ZImageControlNetModel", sizes | {"add_control_noise_refiner": kind}),
        format=None,
        **extra,
    )


FILES = {
    "anima": File("Anima", ANIMA, r.ANIMA, None, extra=ADAPTER),
    "anima fp8": File("Anima", ANIMA, r.ANIMA, "FP8", "marker and header", ADAPTER),
    "clip_l": File("CLIP", ("CLIPTextModel", CLIP), Layout({r"^(text_model\.)?": "text_model."}), None),
    "clip_l all-in-one": File(
        "FLUX.2",
        ("CLIPTextModel", CLIP),
        Layout({r"^(text_model\.)?": "text_encoders.clip_l.transformer.text_model."}),
        None,
        extra={
            "model.diffusion_model.single_stream_modulation.lin.weight": torch.ones(4, 4),
            "text_encoders.clip_l.logit_scale": torch.ones(()),
            "text_encoders.clip_l.transformer.text_projection.weight": torch.ones(64, 64),
            "text_encoders.clip_l.transformer.text_model.embeddings.position_ids": torch.arange(77)[None],
        },
    ),
    "clip_g": File("CLIP", ("CLIPTextModelWithProjection", CLIP), format=None),
    "flux1 int8": File("FLUX.1", FLUX1, BFL),
    "flux1 fp8": File(
        "FLUX.1", FLUX1, BFL.but({"^": "model.diffusion_model."}), "FP8", "", written=old_fp8, where="", cast="bias"
    ),
    "flux2 int8": File("FLUX.2", FLUX2, BFL, "INT8_R1"),
    "flux2 fp8": File("FLUX.2", FLUX2, BFL, "FP8", "header", where="mlp|linear[12]"),
    "flux2 weight for scale": File("FLUX.2", FLUX2, BFL.but({r"\.scale": ".weight"}), None),
    "flux3 base": File("FLUX 3", (FLUX3[0], r.FLUX3_SIZES), r.FLUX3, None),
    "flux3 fp8r": File("FLUX 3", FLUX3, r.FLUX3, "FP8", "", written=by_row, where="blocks|modulations"),
    "flux3 nvfp4": File("FLUX 3", FLUX3, r.FLUX3, "NVFP4_SCALED", "header"),
    "flux3 torchao": File("FLUX 3", FLUX3, Layout(), "FP8", "", written=torchao),
    "flux3 int8": File(
        "FLUX 3",
        FLUX3,
        r.FLUX3.but({"([qkv])_proj": r"qkv@\1"}),
        extra={"single_blocks.0.comfy_attention.config": text()},
    ),
    "flux3 upsampler": File("Qwen3.5", QWEN3_5, extra=MTP, where=r"proj|_fc\d|lm_head|embed_tokens"),
    "flux3 upsampler w6a8": File("Qwen3.5", QWEN3_5, format="W6A8_R64", extra=MTP, where="language_model.layers.*proj"),
    "gemma4": File("Gemma 4", GEMMA4, LIGHTRICKS, extra=BUNDLED),
    "gemma4 gguf": File("Gemma 4", GEMMA4, LIGHTRICKS, "Q8_0", extra=BUNDLED),
    "h3": File(
        "MiniMax-H3", ("MiniMaxH3Transformer3DModel", r.H3_SIZES), r.H3, extra={"rope.inv_freq": torch.ones(16)}
    ),
    "ideogram4 fp8": File("Ideogram 4", IDEOGRAM4, r.IDEOGRAM4, "FP8", "", written=by_row, where="proj|layers"),
    "ideogram4 gguf": File("Ideogram 4", IDEOGRAM4, r.IDEOGRAM4, "Q8_0"),
    "krea2 int8": File("Krea 2", KREA2, r.KREA2),
    "krea2 mxfp8": File("Krea 2", KREA2, r.KREA2, "MXFP8", "header"),
    "mistral fp8": File(
        "Mistral", ("MistralModel", DECODER), Layout({"^": "model."}), "FP8", "header", {"tekken_model": text()}
    ),
    "qwen3_vl": File("Qwen3-VL", ("Qwen3VLModel", r.QWEN3_VL), Layout({"^": "model."}), None),
    "qwen3_vl with a tied head": File(
        "Qwen3-VL",
        ("Qwen3VLForConditionalGeneration", r.QWEN3_VL | {"tie_word_embeddings": True}),
        Layout(lacks="lm_head"),
        None,
    ),
    "qwen2_5_vl fp8": File("Qwen2.5-VL", QWEN2_5_VL, OLD_VL, "FP8", "", written=old_fp8),
    "qwen2_5_vl int8": File("Qwen2.5-VL", QWEN2_5_VL, OLD_VL),
    "qwen_image": File(
        "Qwen-Image",
        ("QwenImageTransformer2DModel", ONE | {"joint_attention_dim": 64}),
        extra={"__index_timestep_zero__": torch.zeros(0)},
    ),
    "qwen_image controlnet": File(
        "Qwen-Image ControlNet", ("QwenImageControlNetModel", ONE | {"joint_attention_dim": 64}), format=None
    ),
    "qwen_image 2.1": File(
        "Qwen-Image 2.1",
        ("QwenImage21Transformer2DModel", ONE | {"context_in_dim": 64, "axes_dims_rope": (8, 12, 12)}),
        Layout({"gate_layer": "gate_up@q", r"img_mlp\.proj": "img_mlp.gate_up@k"}),
    ),
    "t5 fp16": File("T5", ("T5EncoderModel", T5), format=None),
    "t5 all fp8": File("T5", ("T5EncoderModel", T5), format="FP8", where="^$", cast=""),
    "t5 fp8": File("T5", ("T5EncoderModel", T5), Layout(), "FP8", "", written=old_fp8, where=r"\.(w?[qkvo]|wi_.)\."),
    "umt5 fp8": File(
        "T5", ("UMT5EncoderModel", T5), Layout(lacks="embed_tokens"), "FP8", "", {"spiece_model": text()}, old_fp8
    ),
    "wan fp8": File("Wan", WAN, Layout(dict(_WAN)), "FP8", "", written=old_fp8, where=""),
    "wan int8": File("Wan", WAN, Layout(dict(_WAN)), marks="marker and header"),
    "z_image": File("Z-Image", Z_IMAGE, Layout(dict(_Z_IMAGE)), None, extra={"norm_final.weight": torch.ones(8)}),
    "z_image fp8": File("Z-Image", Z_IMAGE, Layout(dict(_Z_IMAGE)), "FP8", "", written=kijai, where=""),
    "z_image controlnet 1.0": z_control(None),
    "z_image controlnet 2.0": z_control(
        "control_layers", extra={"control_noise_refiner.0.ffn_norm1.weight": torch.ones(8)}
    ),
    "z_image controlnet 2.1": z_control("control_noise_refiner"),
}


def as_gguf(tensors, extra, path):
    entries = {n: entry(t, "Q8_0" if t.ndim == 2 and t.shape[1] % 32 == 0 else "F32") for n, t in tensors.items()}
    bundled = {name: (t.view(torch.int8) if t.dtype == torch.uint8 else t).numpy() for name, t in extra.items()}
    return write_gguf(path, entries | bundled), {name: each.values() for name, each in entries.items()}


@pytest.mark.filterwarnings("ignore:.*is in tensors that are no linear layers")
@pytest.mark.parametrize("name", FILES)
def test_every_tensor_is_the_file_s_and_inspect_names_the_model(name, tmp_path):
    file = FILES[name]
    dense = small(file.model[0], **file.model[1])
    values = file.layout(dense)
    if file.format == "Q8_0":
        path, values = as_gguf(values, file.extra, tmp_path / "model.gguf")
    else:
        stored, header, values = packed(values, file.format, file.where if file.format else "^$", file.marks)
        cast = {key: tensor.to(torch.float8_e4m3fn) for key, tensor in values.items() if re.search(file.cast, key)}
        stored, values = stored | cast, values | {key: tensor.float() for key, tensor in cast.items()}
        path = write_safetensors(tmp_path / "model.safetensors", file.written(stored) | file.extra, header)
    config = GGUFConfig(path) if file.format == "Q8_0" else INT8Config(weights=path)
    model = type(dense).from_pretrained(config_only(dense, tmp_path / "base"), quantization_config=config)

    assert describe_file(path)["family"] == file.family
    kept = formats(model)
    assert {format[:3] for format in kept.values()} == {(file.format or "INT8")[:3]}
    found = file.layout(model.dequantize())
    if file.format is None:  # It was quantized as it loaded.
        assert all((found[key] - wanted).norm() < 0.02 * wanted.norm() for key, wanted in values.items())
    else:
        assert_same(found, values)


def load(dense, stored, folder, header=None):
    config = INT8Config(weights=write_safetensors(folder / "model.safetensors", stored, header))
    return type(dense).from_pretrained(config_only(dense, folder / "base"), quantization_config=config)


def test_the_upsampler_s_w4a8_file_mixes_formats_and_rotations(tmp_path):
    sizes = QWEN3_5[1] | {"vision_config": r.VISION | {"intermediate_size": 80}}
    dense = small(QWEN3_5[0], **sizes | {"text_config": sizes["text_config"] | {"intermediate_size": 256}})
    values, stored = (
        Layout()(dense),
        packed(MTP | {"mtp.layers.0.mlp.up_proj.weight": torch.ones(8, 64)}, "INT8_R64", "")[0],
    )
    stored |= values
    layers = {"lm_head": "INT8_R64", "model.language_model.embed_tokens": "INT8_R64"}
    layers |= {
        "model.language_model.layers.0.mlp.down_proj": "W4A8",
        "model.visual.blocks.0.mlp.linear_fc2": "INT8_R16",
    }
    for layer, format in layers.items():
        parts, values[f"{layer}.weight"] = comfy_layer(format, values[f"{layer}.weight"])
        stored |= {f"{layer}.{key}": part for key, part in parts.items()}
    model = load(dense, stored, tmp_path)
    assert formats(model).keys() == layers.keys()
    assert_same(Layout()(model.dequantize()), values)


def test_flux2_s_mistral_file_has_only_the_layers_that_are_read(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes = {"text_config": DECODER | {"num_hidden_layers": 3}, "vision_config": vision, "tie_word_embeddings": False}
    dense = small("Mistral3ForConditionalGeneration", **sizes)
    layout = Layout({r"^model\.language_model": "model"}, lacks=r"vision|modal|lm_head|^model\.norm|layers\.2")
    stored, header, values = packed(layout(dense), "FP8", "layers", "header")
    stored |= {"tekken_model": text(), "scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}
    assert_same(layout(load(dense, stored, tmp_path, header).dequantize()), values)


def test_z_image_s_lite_controlnet_takes_its_form_from_the_file(tmp_path):
    """No repository has its config, and diffusers takes it for the first release."""
    name, sizes = z_control(None).model
    form = {"control_layers_places": [0, 10, 20], "control_in_dim": 33}
    lite = small(name, **sizes | form | {"add_control_noise_refiner": "control_noise_refiner"})
    stored, _, values = packed(Layout()(lite), "INT8_R64", "attention")
    model = load(small(name, **sizes), stored, tmp_path)
    assert model.control_layers_places == [0, 10, 20]
    assert_same(Layout()(model.dequantize()), values)
