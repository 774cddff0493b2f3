"""Writes a GGUF file one tensor at a time, so that the model never has to be in memory as a whole."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from tqdm.auto import tqdm

from ..common.errors import printable
from ..common.staging import staged_file
from .formats import FLOAT_TYPES, tensor_bytes


@dataclass(frozen=True)
class PendingTensor:
    name: str
    ggml_type: str
    shape: tuple[int, ...]
    """In weights, not bytes, and in PyTorch's order."""
    produce: Callable[[], torch.Tensor]
    """Called once, when the tensor's turn comes. Returns packed uint8 rows, or floats of the type, on any device."""

    @property
    def nbytes(self) -> int:
        return tensor_bytes(self.ggml_type, self.shape)


def write_file(
    path: str | os.PathLike[str], metadata: Mapping[str, Any], tensors: Sequence[PendingTensor], *, overwrite: bool
) -> None:
    """Write the whole file or nothing. Integers become uint32, and lists of them int32, as readers expect."""
    with staged_file(Path(path).expanduser(), overwrite) as new:
        _write(new, metadata, tensors, printable(f"Writing {new.name}"))


def may_be_narrow(name: str, shape: tuple[int, ...]) -> bool:
    """Readers expect float32 for small tensors, and for all but weight matrices."""
    return name.endswith(".weight") and len(shape) == 2 and math.prod(shape) > 1024


def _write(path: Path, metadata: Mapping[str, Any], tensors: Sequence[PendingTensor], label: str) -> None:
    with closing(gguf.GGUFWriter(path, arch=metadata.get("general.architecture", ""))) as writer:
        for key, value in metadata.items():
            if key == "general.alignment":
                writer.add_custom_alignment(value)
            elif isinstance(value, list | tuple):
                writer.add_array(key, list(value))
            elif key != "general.architecture":
                writer.add_key_value(key, value, _value_type(value))
        for tensor in tensors:
            # Any dtype but uint8 tells the writer that the shape counts weights.
            ggml_type = gguf.GGMLQuantizationType[tensor.ggml_type]
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, ggml_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        assert writer.fout is not None
        (file,) = writer.fout
        with tqdm(desc=label, total=sum(tensor.nbytes for tensor in tensors), unit="B", unit_scale=True) as progress:
            for tensor in tensors:
                writer.write_padding(file, file.tell())
                file.write(_produce_bytes(tensor).data)  # The writer's own method would not tell why a write failed.
                progress.update(tensor.nbytes)
        writer.write_padding(file, file.tell())


def _value_type(value: Any) -> gguf.GGUFValueType:
    if isinstance(value, int) and not isinstance(value, bool):
        return gguf.GGUFValueType.UINT32 if 0 <= value < 2**32 else gguf.GGUFValueType.INT64
    return gguf.GGUFValueType.get_type(value)


def _produce_bytes(tensor: PendingTensor) -> np.ndarray:
    data = tensor.produce()
    if data.dtype not in (torch.uint8, FLOAT_TYPES.get(tensor.ggml_type)) or data.nbytes != tensor.nbytes:
        raise ValueError(
            f"Tensor {tensor.name!r} should be {tensor.nbytes:,} bytes of {tensor.ggml_type} for shape {tensor.shape}, "
            f"but is {data.dtype} of shape {tuple(data.shape)}."
        )
    # Restating the stride lets `view` take a tensor of one element or none, which counts as contiguous with any.
    return data.detach().cpu().contiguous().as_strided((data.numel(),), (1,)).view(torch.uint8).numpy()
