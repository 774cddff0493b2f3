"""A safetensors header that asks for absurd work is refused before that work is done."""

import json

import pytest

from diffusers_omni_quant.loading.opening import open_file
from diffusers_omni_quant.weights.sources import File


def entry(*shape, size=0):
    return {"dtype": "U8", "shape": shape, "data_offsets": [0, size]}


HEADERS = {
    "100,000 dimensions": lambda: {"a": entry(*[2**62] * 100_000)},
    "absurd shape": lambda: {"a": entry(2**30, 2**30, 0)},
    "bytes in a name": lambda: {"a" * 1025: entry(0)},
    "32,769 tensors": lambda: {str(index): 0 for index in range(2**15 + 1)},
    "32,769 metadata keys": lambda: {"__metadata__": {str(index): "" for index in range(2**15 + 1)}},
    "items in its header": lambda: {"a": [{}] * 2**19},
    "strings in its header": lambda: {"a": [""] * 2**19},
    "bytes of markers": lambda: {"a.comfy_quant": entry(2**20 + 1, size=2**20 + 1)},
    "metadata .it has .* items": lambda: {"__metadata__": {"_quantization_metadata": json.dumps([[]] * 2**19)}},
}


def opened(header, folder):
    text = json.dumps(header).encode()
    (path := folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(2**20 + 1))
    return open_file([File.at(path)], ".safetensors")


@pytest.mark.parametrize("cause", HEADERS)
def test_each_limit_is_named_in_a_short_message(cause, tmp_path):
    with pytest.raises(ValueError, match=cause) as caught:
        opened(HEADERS[cause](), tmp_path)
    assert len(str(caught.value)) < 400


def test_json_within_a_metadata_string_is_only_text(tmp_path):
    metadata = {"folder": "C:\\", "tags": json.dumps(["a"] * 2**20)}
    assert opened({"__metadata__": metadata, "a": entry(1, size=1)}, tmp_path).metadata == metadata
