"""Makes GGUF blocks and files with the `gguf` package alone, so that they are independent of the code under test."""

from pathlib import Path

import gguf
import numpy as np

WEIGHT_RMS = 0.03

# Where a block keeps its float16 scale, if not at the start.
_SCALE_OFFSETS = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208, "TQ1_0": 52, "TQ2_0": 64}
# The second float16 of these types, as the multiple of the first that centres the weights on zero.
_CENTRING = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}


def dequantize(packed, ggml_type):
    return gguf.quants.dequantize(np.asarray(packed), gguf.GGMLQuantizationType[ggml_type])


def random_blocks(ggml_type, rows, columns, seed=0):
    """uint8 `[rows, row_bytes]` in which every bit is random, except that scales give weight-like values."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[ggml_type]]
    assert columns % block_size == 0, f"{columns} columns are not whole {ggml_type} blocks"
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 256, (rows * columns // block_size, block_bytes), dtype=np.uint8)
    if ggml_type == "MXFP4":
        blocks[:, 0] = rng.integers(119, 122, len(blocks))
    elif ggml_type == "NVFP4":
        blocks[:, :4] = rng.integers(1, 12, (len(blocks), 4))
    elif len(blocks):
        sample = blocks[:64]
        _set_scales(sample, ggml_type, np.ones(len(sample)))
        unit_rms = np.sqrt(np.mean(dequantize(sample, ggml_type) ** 2))
        _set_scales(blocks, ggml_type, rng.uniform(0.5, 1.5, len(blocks)) * WEIGHT_RMS / unit_rms)
    return blocks.reshape(rows, columns // block_size * block_bytes)


def _set_scales(blocks, ggml_type, scales):
    factors = [1, _CENTRING[ggml_type]] if ggml_type in _CENTRING else [1]
    halves = np.outer(scales, factors).astype(np.float16).view(np.uint8)
    if ggml_type == "IQ1_M":  # Its scale is spread over the top nibbles of the last four 16-bit words.
        nibbles = np.stack([halves << 4, halves & 0xF0], axis=-1).reshape(-1, 4)
        blocks[:, 49::2] = blocks[:, 49::2] & 0x0F | nibbles
    else:
        offset = _SCALE_OFFSETS.get(ggml_type, 0)
        blocks[:, offset : offset + halves.shape[1]] = halves


def write_gguf(path, tensors, metadata=None, architecture=None, tensors_per_part=0):
    """Write `tensors`, each a float array or `(uint8 rows, type name)`, and return the path of the first part."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture or "", split_max_tensors=tensors_per_part)
    for key, value in (metadata or {}).items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        else:
            value = list(value) if isinstance(value, tuple) else value
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, ggml_type = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.asarray(data), raw_dtype=ggml_type and gguf.GGMLQuantizationType[ggml_type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]
