"""The kernel gives the reference's bits for every code and scale. `tests/layers` checks the reference."""

import pytest
import torch

from diffusers_omni_quant.formats import FORMATS
from diffusers_omni_quant.formats.grouped import Grouped
from diffusers_omni_quant.formats.narrow_int8 import NarrowINT8
from diffusers_omni_quant.kernels.unpack import constants, unpack, unpack_kernel
from tests.support.triton_tools import INTERPRETED, compile_for_gpu

PACKINGS = {each.packing: isinstance(each, NarrowINT8) for each in FORMATS.values() if isinstance(each, Grouped)}
packings = pytest.mark.parametrize("packing", PACKINGS, ids=lambda packing: "-".join(map(str, packing)))


@pytest.mark.kernel
@packings
def test_the_kernel_equals_the_reference(packing, device):
    rows, columns = 5, 1152
    packed = torch.randint(0, 256, (rows, packing.row_bytes(columns)), dtype=torch.uint8)
    floats = packing.codes_start(columns) if packing.scales == "f32" else packing.table_bytes
    if floats:
        packed[:, :floats] = (torch.randn(rows, floats // 4) * 4).view(torch.uint8)
    scales, dtype = (None, torch.int8) if PACKINGS[packing] else (torch.rand(rows, device=device), torch.float32)
    packed = packed.to(device)
    is_finite = unpack.reference(packed, scales, *packing, torch.float32).isfinite()
    actual, expected = (run(packed, scales, *packing, dtype) for run in (unpack.kernel, unpack.reference))
    assert is_finite.float().mean() > 0.8 and torch.equal(actual[is_finite], expected[is_finite])


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@packings
def test_it_compiles_without_fp8_units(packing):
    pytest.importorskip("triton")
    signature = {"out": "*i8" if PACKINGS[packing] else "*bf16", "packed": "*u8", "row_scales": "*fp32"}
    known = dict(zip(unpack_kernel.arg_names[3:], constants(packing, 3072), strict=True))
    assert "e4m3" not in compile_for_gpu(unpack_kernel, 80, signature, known).asm["ptx"].partition(".section")[0]
