"""Small models, and the layouts of their published files. The tables are written apart from the package's rules.

Substitutions lead from the model's names to the file's, in order. `@q`, `@k`, `@v` and `@m` mark a tensor's parts.
"""

import json
import re
from collections import defaultdict
from typing import NamedTuple

import diffusers
import pytest
import torch
import transformers

from tests.support.comfy import comfy_layer
from tests.support.exact import relative_error
from tests.support.published import json_tensor


class Layout(NamedTuple):
    names: dict = {}  # noqa: RUF012 (never changed)
    swapped: str = "^$"
    """The file's tensors whose halves are the other way round."""
    flat: str = "^$"
    lacks: str = "^$"

    def __call__(self, model):
        parts = defaultdict(dict)
        for name, tensor in model.state_dict().items():
            for pattern, replacement in self.names.items():
                name = re.sub(pattern, replacement, name)
            parts[re.sub("@.", "", name)]["qkvm".find(name.partition("@")[2][:1])] = tensor
        tensors = {}
        for name, pieces in parts.items():
            whole = torch.cat([pieces[key] for key in sorted(pieces)]) if len(pieces) > 1 else pieces.popitem()[1]
            whole = torch.cat(whole.chunk(2)[::-1]) if re.search(self.swapped, name) else whole
            tensors[name] = (whole.flatten() if re.search(self.flat, name) else whole).clone()
        return {name: tensor for name, tensor in tensors.items() if not re.search(self.lacks, name)}

    def but(self, names):
        return self._replace(names=self.names | names)


def small(name, **sizes):
    """Vectors and tables are random too, or a swapped one would not show."""
    torch.manual_seed(0)
    if (kind := getattr(diffusers, name, None) or getattr(transformers, name, None)) is None:
        pytest.skip(f"this release has no {name}")
    model = kind(kind.config_class(**sizes)) if hasattr(kind, "config_class") else kind(**sizes)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.std(correction=0) == 0:
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
    return model.eval().requires_grad_(False)


def packed(tensors, format, where, marks="marker"):
    """The file's tensors and header, and the values that they stand for."""
    stored, values, header = dict(tensors), dict(tensors), {}
    for name, weight in tensors.items():
        if name.endswith(".weight") and weight.ndim == 2 and weight.shape[1] % 64 == 0 and re.search(where, name):
            parts, values[name] = comfy_layer(format, weight)
            layer, marker = name.removesuffix(".weight"), json.loads(bytes(parts.pop("comfy_quant")))
            stored |= {f"{layer}.{key}": part for key, part in parts.items()}
            stored |= {f"{layer}.comfy_quant": json_tensor(marker)} if "marker" in marks else {}
            header |= {layer: marker} if "header" in marks else {}
    return stored, {"_quantization_metadata": json.dumps({"layers": header})} if header else None, values


def assert_same(found, values):
    assert found.keys() == values.keys()
    for name, wanted in values.items():
        assert found[name].shape == wanted.shape, name
        assert torch.equal(found[name], wanted) or relative_error(found[name], wanted) < 1e-6, name


HEADS = {"num_attention_heads": 2, "attention_head_dim": 32}
DECODER = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
DECODER |= {"head_dim": 32, "vocab_size": 128, "num_hidden_layers": 2}
VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
VISION |= {"patch_size": 2, "num_position_embeddings": 16}
QWEN3_VL = {
    "text_config": DECODER | {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 4, 4]}},
    "vision_config": VISION | {"deepstack_visual_indexes": [0]},
}

FLUX3_SIZES = HEADS | {"num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 64, "axes_dims_rope": (8,) * 4}
FLUX3 = Layout(
    {
        "^x_embedders": "emb_in",
        "^context_embedder": "txt_in",
        "^mode_blocks": "content_mode_blocks",
        "^single_transformer_blocks": "single_blocks",
        "^target_timestep_embedder": "ref_time_in",
        "^timestep_embedder": "time_in",
        r"_in\.linear_1": "_in.in_layer",
        r"_in\.linear_2": "_in.out_layer",
        r"(modulations\.\w+)\.linear": r"\1.lin",
        "^proj_out": "final_layer.image.linear",
        r"^norm_out\.linear": "final_layer.image.adaLN_modulation.1",
        r"attn\.to_([qkv])": r"\1_proj",
        r"attn\.to_out\.0": "attn_out",
        r"attn\.norm_q\.weight": "norm.query_norm.scale",
        r"attn\.norm_k\.weight": "norm.key_norm.scale",
        r"ff\.linear_": "mlp_",
    },
    swapped="adaLN",
)

KREA2_SIZES = HEADS | {"num_layers": 1, "num_key_value_heads": 1, "intermediate_size": 128, "text_hidden_dim": 64}
KREA2_SIZES |= {"text_num_attention_heads": 2, "text_num_key_value_heads": 2, "text_intermediate_size": 64}
KREA2_SIZES |= {"axes_dims_rope": (8, 12, 12)}
KREA2 = Layout(
    {
        "^img_in": "first",
        r"^time_embed\.linear_1": "tmlp.0",
        r"^time_embed\.linear_2": "tmlp.2",
        "^time_mod_proj": "tproj.1",
        r"^txt_in\.norm\.weight": "txtmlp.0.scale",
        r"^txt_in\.linear_1": "txtmlp.1",
        r"^txt_in\.linear_2": "txtmlp.3",
        "^text_fusion": "txtfusion",
        "^transformer_blocks": "blocks",
        "^final_layer": "last",
        r"last\.norm\.weight": "last.norm.scale",
        r"last\.scale_shift_table": "last.modulation.lin",
        "scale_shift_table": "mod.lin",
        r"attn\.to_([qkv])\.": r"attn.w\1.",
        r"to_out\.0": "wo",
        "to_gate": "gate",
        r"norm_([qk])\.weight": r"qknorm.\1norm.scale",
        r"\.ff\.": ".mlp.",
        r"norm1\.weight": "prenorm.scale",
        r"norm2\.weight": "postnorm.scale",
    },
    flat=r"\.mod\.lin",
)

H3_SIZES = {"num_attention_heads": 2, "num_layers": 2, "hidden_size": 128, "num_refiner_layers": 1, "ffn_dim": 128}
H3_SIZES |= {"text_dim": 64, "time_embed_hidden_dim": 64, "time_embed_dim": 64}
H3 = Layout(
    {
        "^transformer_blocks": "blocks",
        "refiner_blocks": "blocks",
        "^proj_in": "video_patch_proj",
        "^audio_proj_in": "audio_patch_proj",
        "^context_embedder": "condition_proj",
        "^proj_out": "final_layer.video_out",
        "^audio_proj_out": "final_layer.audio_out",
        r"^norm_out\.norm": "final_layer.norm",
        r"^norm_out\.linear": "final_layer.adaln_proj.linear",
        r"embedder\.linear_1": "embedder.proj_in",
        r"embedder\.linear_2": "embedder.proj_out",
        r"to_([qkv])\.": r"qkv_proj@\1.",
        r"attn\.norm_(.)": r"attn.\1_norm",
        r"to_out\.0": "out_proj",
        r"ff\.net\.0\.proj": "mlp.fc1",
        r"ff\.net\.2": "mlp.fc2",
    },
    swapped="fc1",
)

IDEOGRAM4_SIZES = {"num_layers": 1, "num_attention_heads": 1, "intermediate_size": 64, "adaln_dim": 64}
IDEOGRAM4_SIZES |= {"llm_features_dim": 128}
IDEOGRAM4 = Layout({r"to_([qkv])\.": r"qkv@\1.", r"to_out\.0": "o"})

ANIMA_SIZES = HEADS | {"num_layers": 1, "extra_pos_embed_type": None, "text_embed_dim": 64, "adaln_lora_dim": 32}
CONDITIONER_SIZES = {"source_dim": 64, "target_dim": 64, "model_dim": 64, "num_layers": 1, "num_attention_heads": 2}
CONDITIONER_SIZES |= {"target_vocab_size": 128, "min_sequence_length": 8}
ANIMA = Layout(
    {
        r"^time_embed\.t_embedder": "t_embedder.1",
        r"^time_embed\.norm": "t_embedding_norm",
        r"^patch_embed\.proj": "x_embedder.proj.1",
        r"^norm_out\.linear_": "final_layer.adaln_modulation.",
        "^proj_out": "final_layer.linear",
        "^transformer_blocks": "blocks",
        r"norm1\.linear_": "adaln_modulation_self_attn.",
        r"norm2\.linear_": "adaln_modulation_cross_attn.",
        r"norm3\.linear_": "adaln_modulation_mlp.",
        "attn1": "self_attn",
        "attn2": "cross_attn",
        r"to_([qkv])\.": r"\1_proj.",
        r"to_out\.0": "output_proj",
        r"norm_([qk])\.": r"\1_norm.",
        r"ff\.net\.0\.proj": "mlp.layer1",
        r"ff\.net\.2": "mlp.layer2",
        "^": "net.",
    }
)
CONDITIONER = Layout({"^": "net.llm_adapter."})
