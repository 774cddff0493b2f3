"""Damaged and mistaken files, through `from_pretrained` and under a memory cap."""

import json
import re
import struct
import sys

import pytest
import torch

from diffusers_omni_quant import FP8Config, GGUFConfig
from tests.support.gguf_files import write_gguf
from tests.support.models import build
from tests.support.published import careful, config_only, entry, fp8_tensors, gguf_entries, write_safetensors

if sys.platform != "linux":
    pytest.skip("needs a limit on address space", allow_module_level=True)

from tests.loading.in_subprocess import case, results_of

# The cause and the remedy that each file's error gives.
EXPECTED = {
    "empty.gguf": "empty.*download",
    "cut.gguf": "cut off.*download",
    "page.gguf": "(html|web page).*download",
    "pointer.gguf": "git lfs.*(download|pull)",
    "counts.gguf": "tensors.*download",
    "shape.gguf": "absurd|weights|elements",
    "type.gguf": "type.*99",
    "other.gguf": "holds a Wan model.*use the file",
    "parts-00001-of-00003.gguf": "00002-of-00003.*download all parts",
    "missing.gguf": r"lacks proj_out\.weight.*use a file",
    "third.gguf": r"to_q\.weight is \(171, 256\) in the file.*use the file",
    "surplus.gguf": r"not understood.*extra\.weight.*use another file",
    "twice.gguf": r"proj_out\.weight twice.*use",
    "empty.safetensors": "empty.*download",
    "cut.safetensors": "cut off.*download",
    "page.safetensors": "(html|web page).*download",
    "pointer.safetensors": "git lfs.*(download|pull)",
    "counts.safetensors": "absurd.*download",
    "shape.safetensors": "a has an absurd shape.*download",
    "rows.safetensors": "absurd shape.*download",
    "type.safetensors": "unsupported type F3",
    "gguf.safetensors": "use GGUFConfig",
    "metadata.safetensors": "unreadable quantization metadata.*download",
}


def one_tensor_gguf(shape, ggml_type):
    return b"GGUF" + struct.pack("<IQQQ1sI2QIQ", 3, 1, 0, 1, b"a", 2, *shape, ggml_type, 0) + bytes(256)


def one_tensor_safetensors(name, dtype, shape, size):
    header = json.dumps({name: {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(size)


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("bad"), build("flux2", num_layers=1, num_single_layers=1)
    entries, _ = gguf_entries("flux2", model, careful("Q4_K"))
    tensors, _ = fp8_tensors("flux2", model, "old")
    sound = write_gguf(folder / "sound.gguf", entries).read_bytes()
    contents = {
        "cut.gguf": sound[: len(sound) // 2],
        "counts.gguf": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 2**60) + bytes(64),
        "shape.gguf": one_tensor_gguf((2**40, 2**40), 0),
        "type.gguf": one_tensor_gguf((4, 4), 99),
        "cut.safetensors": write_safetensors(folder / "sound.safetensors", tensors).read_bytes()[:-9],
        "counts.safetensors": struct.pack("<Q", 2**60) + b"{}",
        "shape.safetensors": one_tensor_safetensors("a", "F32", [2**40, 2**40], 4),
        "rows.safetensors": one_tensor_safetensors("double_blocks.0.img_attn.qkv.weight", "F32", [2**40, 0], 0),
        "type.safetensors": one_tensor_safetensors("a", "F3", [1], 4),
        "gguf.safetensors": sound,
    }
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
    for suffix in ("gguf", "safetensors"):
        contents |= {f"empty.{suffix}": b"", f"page.{suffix}": b"<!doctype html><html>", f"pointer.{suffix}": pointer}
    for name, data in contents.items():
        (folder / name).write_bytes(data)
    write_gguf(folder / "other.gguf", gguf_entries("wan", build("wan", num_layers=1), careful("Q4_K"))[0])
    write_gguf(folder / "parts.gguf", entries, tensors_per_part=12)
    (folder / "parts-00002-of-00003.gguf").unlink()
    write_gguf(folder / "missing.gguf", {n: t for n, t in entries.items() if n != "final_layer.linear.weight"})
    for name, key, shape in (
        ("third", "double_blocks.0.img_attn.qkv.weight", (512, 256)),
        ("surplus", "extra.weight", (4,)),
        ("twice", "proj_out.weight", (128, 256)),
    ):
        write_gguf(folder / f"{name}.gguf", entries | {key: entry(torch.ones(shape), "F16")})
    write_safetensors(folder / "metadata.safetensors", tensors, {"_quantization_metadata": "{"})

    config_only(model, folder)
    cases = [
        case(type(model), folder, GGUFConfig, gguf_model=folder / name)
        if name.endswith(".gguf")
        else case(type(model), folder, FP8Config, weights=folder / name)
        for name in ("sound.gguf", *EXPECTED)
    ]
    return dict(zip(EXPECTED, results_of("errors", cases), strict=True))


@pytest.mark.slow
def test_each_error_names_the_file_the_cause_and_the_remedy(messages):
    unhelpful = {
        name: message
        for name, message in messages.items()
        if name.partition("-")[0] not in message or not re.search(EXPECTED[name], message.replace(name, ""), re.I)
    }
    assert not unhelpful, json.dumps(unhelpful, indent=1)
