"""Writes a model the way its community files are published. It shares no names or code with the loader's rules."""

import json
import re
import zlib
from collections import defaultdict
from typing import NamedTuple

import gguf
import numpy as np
import safetensors.torch
import torch

from tests.support.gguf_files import dequantize, random_blocks, write_gguf

# Substitutions from the model's names to the file's, applied in order. `@n` marks part n of a fused tensor.
_FLUX = (
    (r"^x_embedder", "img_in"),
    (r"^context_embedder", "txt_in"),
    (r"^time_\w+_embed\.timestep_embedder", "time_in"),
    (r"^time_\w+_embed\.guidance_embedder", "guidance_in"),
    (r"^time_text_embed\.text_embedder", "vector_in"),
    (r"_in\.linear_1", "_in.in_layer"),
    (r"_in\.linear_2", "_in.out_layer"),
    (r"^proj_out", "final_layer.linear"),
    (r"^norm_out\.linear", "final_layer.adaLN_modulation.1"),
    (r"(stream_modulation\w*)\.linear", r"\1.lin"),
    (r"^single_transformer_blocks", "single_blocks"),
    (r"^transformer_blocks", "double_blocks"),
    (r"^(single.*)\.attn\.to_qkv_mlp_proj", r"\1.linear1"),
    (r"^(single.*)\.(attn\.to_out|proj_out)", r"\1.linear2"),
    (r"^(single.*)\.attn\.to_([qkv])\.", r"\1.linear1@\2."),
    (r"^(single.*)\.proj_mlp", r"\1.linear1@m"),
    (r"^(single.*)\.norm\.linear", r"\1.modulation.lin"),
    (r"^(single.*)\.attn\.norm_([qk])\.weight", r"\1.norm.\2_norm.scale"),
    (r"\.attn\.to_([qkv])\.", r".img_attn.qkv@\1."),
    (r"\.attn\.add_([qkv])_proj", r".txt_attn.qkv@\1"),
    (r"\.attn\.to_out\.0", ".img_attn.proj"),
    (r"\.attn\.to_add_out", ".txt_attn.proj"),
    (r"\.attn\.norm_([qk])\.weight", r".img_attn.norm.\1_norm.scale"),
    (r"\.attn\.norm_added_([qk])\.weight", r".txt_attn.norm.\1_norm.scale"),
    (r"\.q_norm", ".query_norm"),
    (r"\.k_norm", ".key_norm"),
    (r"\.ff\.", ".img_mlp."),
    (r"\.ff_context\.", ".txt_mlp."),
    (r"_mlp\.(linear_in|net\.0\.proj)", "_mlp.0"),
    (r"_mlp\.(linear_out|net\.2)", "_mlp.2"),
    (r"\.norm1\.linear", ".img_mod.lin"),
    (r"\.norm1_context\.linear", ".txt_mod.lin"),
)
_Z_IMAGE = (
    (r"^all_(\w+)\.2-1", r"\1"),
    (r"\.to_([qkv])\.", r".qkv@\1."),
    (r"\.to_out\.0", ".out"),
    (r"\.norm_([qk])\.", r".\1_norm."),
)
_WAN = (
    (r"^condition_embedder\.(time|text)_embedder\.linear_1", r"\1_embedding.0"),
    (r"^condition_embedder\.(time|text)_embedder\.linear_2", r"\1_embedding.2"),
    (r"^condition_embedder\.time_proj", "time_projection.1"),
    (r"^condition_embedder\.image_embedder\.norm1", "img_emb.proj.0"),
    (r"^condition_embedder\.image_embedder\.ff\.net\.0\.proj", "img_emb.proj.1"),
    (r"^condition_embedder\.image_embedder\.ff\.net\.2", "img_emb.proj.3"),
    (r"^condition_embedder\.image_embedder\.norm2", "img_emb.proj.4"),
    (r"^scale_shift_table", "head.modulation"),
    (r"^proj_out", "head.head"),
    (r"scale_shift_table", "modulation"),
    (r"\.attn1\.", ".self_attn."),
    (r"\.attn2\.", ".cross_attn."),
    (r"\.to_([qkv])\.", r".\1."),
    (r"\.to_out\.0", ".o"),
    (r"\.add_([kv])_proj", r".\1_img"),
    (r"norm_added_k", "norm_k_img"),
    (r"ffn\.net\.0\.proj", "ffn.0"),
    (r"ffn\.net\.2", "ffn.2"),
    (r"\.norm2\.", ".norm3."),
)
_DECODER = (
    (r"^model\.(language_model\.)?", ""),
    (r"^embed_tokens", "token_embd"),
    (r"^norm\.", "output_norm."),
    (r"^lm_head", "output"),
    (r"^layers\.", "blk."),
    (r"self_attn\.o_proj", "attn_output"),
    (r"self_attn\.([qkv])_proj", r"attn_\1"),
    (r"self_attn\.([qk])_norm", r"attn_\1_norm"),
    (r"input_layernorm", "attn_norm"),
    (r"post_attention_layernorm", "ffn_norm"),
    (r"mlp\.(\w+)_proj", r"ffn_\1"),
)
_T5 = (
    (r"^shared", "token_embd"),
    (r"^encoder\.final_layer_norm", "enc.output_norm"),
    (r"^encoder\.block", "enc.blk"),
    (r"layer\.0\.SelfAttention\.relative_attention_bias", "attn_rel_b"),
    (r"layer\.0\.SelfAttention\.", "attn_"),
    (r"layer\.0\.layer_norm", "attn_norm"),
    (r"layer\.1\.layer_norm", "ffn_norm"),
    (r"layer\.1\.DenseReluDense\.wi_0", "ffn_gate"),
    (r"layer\.1\.DenseReluDense\.wi_1", "ffn_up"),
    (r"layer\.1\.DenseReluDense\.wo", "ffn_down"),
)
_VISION = (
    (r"^model\.visual\.blocks", "v.blk"),
    (r"^model\.visual\.merger\.ln_q", "v.post_ln"),
    (r"^model\.visual\.merger\.mlp", "mm"),
    (r"attn\.proj", "attn_out"),
    (r"\.norm([12])", r".ln\1"),
    (r"mlp\.(\w+)_proj", r"ffn_\1"),
)
_NAMES = {"flux1": _FLUX, "flux2": _FLUX, "qwen_image": (), "z_image": _Z_IMAGE, "wan": _WAN, "t5": _T5, "umt5": _T5}
_NAMES |= dict.fromkeys(("mistral3", "qwen3", "qwen2_5_vl"), _DECODER)
_NOT_IN_THE_MAIN_FILE = re.compile(r"visual|vision_tower|multi_modal_projector|encoder\.embed_tokens")
_WRITABLE = ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")


class Entry(NamedTuple):
    """Bytes whose leading dimensions are the tensor's own, and their type."""

    data: np.ndarray
    kind: str

    def values(self):
        return torch.from_numpy(dequantize(np.ascontiguousarray(self.data), self.kind).copy())


def entry(tensor, kind, seed=0):
    """The `gguf` package has no encoder for K- and I-quants, so those get random blocks in place of the values."""
    if kind in _WRITABLE:
        data = gguf.quants.quantize(tensor.detach().float().numpy(), gguf.GGMLQuantizationType[kind])
        return Entry(np.ascontiguousarray(data).view(np.uint8).copy(), kind)
    blocks = random_blocks(kind, tensor.numel() // tensor.shape[-1], tensor.shape[-1], seed)
    return Entry(blocks.reshape(*tensor.shape[:-1], -1), kind)


def _fits(tensor, kind):
    return tensor.shape[-1] % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0] == 0


def careful(kind):
    """As city96 and llama.cpp choose types: matrices in the blocks and token tables are packed, vectors are F32."""

    def choose(name, tensor):
        if tensor.ndim != 2 or "pad_token" in name or "attention_bias" in name:
            return "F32"
        packed = re.search(r"(blocks?|layers)\.\d|embed_tokens|shared|lm_head", name) and _fits(tensor, kind)
        return kind if packed else "BF16"

    return choose


def greedy(kind):
    """As stable-diffusion.cpp does: whatever fits a block is packed, norms and bare parameters too."""
    return lambda name, tensor: kind if _fits(tensor, kind) and not name.endswith(".bias") else "BF16"


def _substituted(name, substitutions):
    for old, new in substitutions:
        name = re.sub(old, new, name)
    return name


def original_rows(family, arrays, head_size=None):
    """Arrays by the model's names, as arrays by the file's: renamed, fused and with their rows in its order."""
    groups = defaultdict(dict)
    for name, rows in arrays.items():
        name = _substituted(name, _NAMES[family])
        if family.startswith("flux") and "adaLN_modulation" in name:
            rows = np.concatenate(np.split(rows, 2)[::-1])
        if family == "mistral3" and re.search(r"attn_[qk]\.", name):
            rows = rows.reshape(-1, 2, head_size // 2, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape)
        part = re.search(r"@(.)", name)
        groups[re.sub(r"@.", "", name)]["qkvm".index(part[1]) if part else 0] = rows
    return {name: np.concatenate([parts[index] for index in sorted(parts)]) for name, parts in groups.items()}


def gguf_entries(family, model, choose, original_names=True):
    """The file's entries, and the float32 state dict that they stand for."""
    state = {name: t for name, t in model.state_dict().items() if not _NOT_IN_THE_MAIN_FILE.search(name)}
    if getattr(model.config, "tie_word_embeddings", False):
        state.pop("lm_head.weight", None)
    entries = {name: entry(t, choose(name, t), zlib.crc32(name.encode())) for name, t in state.items()}
    expected = {name: stored.values() for name, stored in entries.items()}
    if not original_names:
        return entries, expected
    head_size = model.config.text_config.head_dim if family == "mistral3" else None
    kinds = {re.sub(r"@.", "", _substituted(name, _NAMES[family])): stored.kind for name, stored in entries.items()}
    rows = original_rows(family, {name: stored.data for name, stored in entries.items()}, head_size)
    return {name: Entry(data, kinds[name]) for name, data in rows.items()}, expected


def as_ggml_stores_them(entries):
    """Writers built on ggml drop leading dimensions of size 1, and fold a fifth dimension into the fourth."""
    result = {}
    for name, (data, kind) in entries.items():
        shape = data.shape if data.ndim < 5 else (-1, *data.shape[2:])
        while len(shape) > 1 and shape[0] == 1:
            shape = shape[1:]
        result[name] = Entry(data.reshape(shape), kind)
    return result


def mmproj_entries(model, old_names=False):
    """Qwen2.5-VL's vision tower. With `old_names`, `ffn_up` and `ffn_down` are the wrong way round."""
    entries, expected = {}, {}
    for name, tensor in model.state_dict().items():
        if "visual" not in name:
            continue
        stored = entry(tensor, "Q8_0" if tensor.ndim == 2 and _fits(tensor, "Q8_0") else "F32")
        expected[name], new = stored.values(), _substituted(name, _VISION)
        if "patch_embed" in name:
            frames = zip(("v.patch_embd.weight", "v.patch_embd.weight.1"), tensor.unbind(2), strict=True)
            entries |= {key: entry(frame.contiguous(), "F32") for key, frame in frames}
        elif "attn.qkv" in name:
            thirds = zip("qkv", np.split(stored.data, 3), strict=True)
            entries |= {new.replace("attn.qkv", f"attn_{part}"): Entry(rows, stored.kind) for part, rows in thirds}
        else:
            other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"} if old_names else {}
            entries[".".join(other.get(part, part) for part in new.split("."))] = stored
    return entries, expected


def publish(family, model, path, kind="Q8_0", **options):
    """Write the usual file of `model`, and return the state dict that it stands for."""
    entries, expected = gguf_entries(family, model, careful(kind))
    write_gguf(path, entries, **options)
    return expected


def fp8_tensors(family, model, form, prefix=""):
    """An FP8 file's tensors and metadata. `form` is "old", "header", "comfy_quant" or "unscaled"."""
    arrays = original_rows(family, {name: t.detach().float().numpy() for name, t in model.state_dict().items()})
    tensors, layers = {}, {}
    for name, array in arrays.items():
        weight, layer = torch.from_numpy(array), name.removesuffix(".weight")
        if form == "unscaled":
            tensors[name] = weight.to(torch.float8_e4m3fn)
        elif weight.ndim == 2 and re.search(r"(blocks|layers)\.\d", name):
            scale = weight.abs().max() / 448
            tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
            keys = ("scale_weight", "scale_input") if form == "old" else ("weight_scale", "input_scale")
            tensors[f"{layer}.{keys[0]}"], tensors[f"{layer}.{keys[1]}"] = scale, torch.tensor(0.37)
            layers[layer] = {"format": "float8_e4m3fn"}
        else:
            tensors[name] = weight.bfloat16()
    if form == "old":
        tensors["scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
    if form == "comfy_quant":
        tensors |= {f"{layer}.comfy_quant": json_tensor(settings) for layer, settings in layers.items()}
    metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
    return {prefix + name: tensor for name, tensor in tensors.items()}, metadata if form == "header" else None


def json_tensor(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def write_safetensors(path, tensors, metadata=None):
    safetensors.torch.save_file(tensors, path, metadata)
    return path


def config_only(model, folder):
    """A component's folder with no weights in it."""
    (model.save_config if hasattr(model, "save_config") else model.config.save_pretrained)(folder)
    return folder


def formats(model):
    """The format of each quantized layer."""
    return {name: module.format for name, module in model.named_modules() if hasattr(module, "qweight")}


def assert_holds(model, expected):
    """Dequantizes `model`, and compares it exactly, tensor by tensor."""
    model.dequantize()
    state = model.state_dict()
    assert expected.keys() <= state.keys()
    for name, values in expected.items():
        assert state[name].shape == values.shape, name
        assert torch.equal(state[name].cpu(), values), name
