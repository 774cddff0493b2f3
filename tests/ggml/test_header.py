import io
import math
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from diffusers_omni_quant.ggml import header, parse_header, row_bytes
from tests.support.gguf_files import random_blocks, write_gguf

METADATA = {"text": "näme", "count": 7, "ratio": 0.5, "flag": False, "shape": [3, 64], "nested": [["a"], ["b", "c"]]}
TENSORS = {
    "packed": (random_blocks("Q4_K", 2, 256), "Q4_K"),
    "long." * 25: np.ones((2, 3, 1, 2, 2), np.float32),
    "norm": (np.ones(6, np.uint8), "BF16"),
    "marker": np.zeros(0, np.float32),
}
STRING, ARRAY, UINT32 = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT32


@pytest.fixture(scope="module")
def valid(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("valid") / "m.gguf", TENSORS, METADATA).read_bytes()


def parse(data, size=None):
    return parse_header(io.BytesIO(data), len(data) if size is None else size, "m.gguf")


def text(value):
    return struct.pack("<Q", len(value)) + value


def start(tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def key(value_type, layout, *values, name=b"key"):
    return start(keys=1) + text(name) + struct.pack(f"<I{layout}", value_type, *values)


def entry(*shape, name=b"w", ggml_type=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, ggml_type, offset)


@pytest.mark.parametrize("alignment", [32, 256])
def test_agrees_with_gguf(alignment, tmp_path):
    metadata = METADATA | {"general.alignment": alignment}
    path = write_gguf(tmp_path / "m.gguf", TENSORS, metadata)
    with path.open("rb") as stream:
        ours = parse_header(stream, path.stat().st_size, str(path))
    assert ours.metadata == metadata
    assert [(t.name, t.ggml_type, t.shape, t.offset, t.nbytes, t.path) for t in ours.tensors.values()] == [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes, path)
        for t in gguf.GGUFReader(path).tensors
    ]


def test_skips_a_vocabulary_in_bounded_memory():
    tokens = b"".join(text(b"token %d" % number) for number in range(250_000))
    data = b"".join(
        [
            start(keys=4),
            text(b"tokens") + struct.pack("<IIQ", ARRAY, STRING, 250_000) + tokens,
            text(b"types") + struct.pack("<IIQ", ARRAY, UINT32, 250_000) + bytes(1_000_000),
            text(b"json") + struct.pack("<I", STRING) + text(bytes(3_000_000)),
            text(b"last") + struct.pack("<II", UINT32, 5),
        ]
    )
    tracemalloc.start()
    try:
        assert parse(data).metadata == {"last": 5}
        assert tracemalloc.get_traced_memory()[1] < len(data) / 2
    finally:
        tracemalloc.stop()


BAD_FILES = {
    "empty": b"",
    "HTML page": b"\n<!DOCTYPE html><html></html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "safetensors file": safetensors.numpy.save({"w": np.ones(1)}),
    "starts with b'PK": b"PK\x03\x04" + bytes(99),
    "version 1": b"GGUF" + struct.pack("<IQQ", 1, 0, 0),
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "cut off.*header": start(tensors=1) + text(b"w"),
    "cut off.*tensors need": start(tensors=1) + entry(2**20, 2**19),
    "tensors, and the limit": start(tensors=2**63),
    "keys, and the limit": start(keys=2**40),
    "bytes in a name": start(keys=1) + struct.pack("<Q", 2**30),
    "bytes of header": key(ARRAY, "IQ", UINT32, 2**60),
    "array items": key(ARRAY, "IQ", STRING, 2**40),
    "nested arrays": key(ARRAY, "IQ" * 9, *[ARRAY, 1] * 9),
    "unknown type 99": key(99, "Q", 0),
    "alignment": key(UINT32, "I", 0, name=b"general.alignment"),
    "dimensions": start(tensors=1) + entry(*[1] * 9),
    "absurd shape": start(tensors=1) + entry(2**62, 2**62, 0),
    "type, number 200": start(tensors=1) + entry(32, ggml_type=200),
    "type, Q8_K": start(tensors=1) + entry(256, ggml_type=15),
    "not whole Q4_K blocks": start(tensors=1) + entry(32, 8, ggml_type=12),
    "twice": start(tensors=2) + entry(1) + entry(1, offset=32) + bytes(99),
    "overlap": start(tensors=2) + entry(16) + entry(1, name=b"v", offset=32) + bytes(99),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_files_name_the_file_the_cause_and_a_remedy(cause):
    with pytest.raises(ValueError, match=rf"^m\.gguf .*{cause}.*\. (Download|Run|Use|Check|Convert)"):
        parse(BAD_FILES[cause])


def test_array_items_are_limited_across_keys(monkeypatch):
    monkeypatch.setattr(header, "MAX_ARRAY_ITEMS", 3000)
    array = text(b"key") + struct.pack("<IIQ", ARRAY, STRING, 2000) + bytes(8 * 2000)
    parse(start(keys=1) + array)
    with pytest.raises(ValueError, match="array items"):
        parse(start(keys=2) + 2 * array)


def test_every_truncation_is_noticed(valid):
    end = max(tensor.offset + tensor.nbytes for tensor in parse(valid).tensors.values() if tensor.nbytes)
    for length in range(1, end):
        with pytest.raises(ValueError, match="cut off"):
            parse(valid[:length])


def test_a_stream_shorter_than_its_stated_size(valid):
    with pytest.raises(OSError, match="ended before"):
        parse(valid[:100], size=len(valid))


patches = st.binary(min_size=1, max_size=4) | st.sampled_from([0, 2**16, 2**31, 2**63, 2**64 - 1]).map(
    struct.Struct("<Q").pack
)


@settings(max_examples=400)
@given(edits=st.lists(st.tuples(st.integers(4, 600), patches), min_size=1, max_size=3))
def test_a_damaged_header_is_refused_or_stays_inside_the_file(valid, edits):
    data = bytearray(valid)
    for position, patch in edits:
        data[position : position + len(patch)] = patch
    try:
        tensors = parse(bytes(data)).tensors.values()
    except ValueError as error:
        assert str(error).startswith("m.gguf ")
    else:
        for tensor in tensors:
            assert tensor.nbytes == row_bytes(tensor.ggml_type, math.prod(tensor.shape))
            assert tensor.nbytes == 0 or tensor.offset + tensor.nbytes <= len(data)
