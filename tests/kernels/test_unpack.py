"""The kernel gives the reference's bits for every code and scale. `tests/layers` checks the reference."""

import pytest
import torch

from diffusers_omni_quant.formats import FORMATS
from diffusers_omni_quant.formats.grouped import Grouped
from diffusers_omni_quant.formats.narrow_int8 import NarrowINT8
from diffusers_omni_quant.kernels.unpack import layout_of, operand_kernel, unpack, unpack_kernel, unpack_operand
from tests.support.exact import relative_error, rotate_exactly
from tests.support.triton_tools import INTERPRETED, compile_for_gpu

PACKINGS = {each.packing: isinstance(each, NarrowINT8) for each in FORMATS.values() if isinstance(each, Grouped)}
packings = pytest.mark.parametrize("packing", PACKINGS, ids=lambda packing: "-".join(map(str, packing)))


def random_rows(packing, rows, columns):
    packed = torch.randint(0, 256, (rows, packing.row_bytes(columns)), dtype=torch.uint8)
    floats = packing.codes_start(columns) if packing.scales == "f32" else packing.table_bytes
    if floats:
        packed[:, :floats] = (torch.randn(rows, floats // 4) * 4).view(torch.uint8)
    return packed


@pytest.mark.kernel
@packings
def test_the_kernel_equals_the_reference(packing, device):
    rows = 5
    packed = random_rows(packing, rows, 2176)
    scales, dtype = (None, torch.int8) if PACKINGS[packing] else (torch.rand(rows, device=device), torch.float32)
    packed = packed.to(device)
    is_finite = unpack.reference(packed, scales, *packing, torch.float32).isfinite()
    actual, expected = (run(packed, scales, *packing, dtype) for run in (unpack.kernel, unpack.reference))
    assert is_finite.float().mean() > 0.8 and torch.equal(actual[is_finite], expected[is_finite])


@pytest.mark.kernel
@pytest.mark.parametrize(("dtype", "rotation", "bound"), [(torch.int8, 64, 0.02), (torch.float8_e4m3fn, 1, 0.04)])
@pytest.mark.parametrize(
    ("name", "columns"), [("NVFP4_SCALED", 2368), ("MXFP8", 192), ("FP8_BLOCKS", 4224), ("FP8_E5M2", 64)]
)
def test_an_operand_is_the_rotated_weight_rounded_once(name, columns, dtype, rotation, bound, device):
    packing = FORMATS[name].packing
    packed, scales = random_rows(packing, 3, columns).to(device), torch.rand(3, device=device)
    packed &= 0xBF  # Every code and scale is then finite.
    values, new_scales = unpack_operand.kernel(packed, scales, *packing, dtype, rotation)
    expected = rotate_exactly(unpack.reference(packed, scales, *packing, torch.float32), rotation)
    assert relative_error(values.double() * new_scales[:, None], expected) < bound
    assert values.float().abs().amax(1).tolist() == [127 if dtype == torch.int8 else 448] * 3


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@packings
def test_it_compiles_without_fp8_units(packing):
    pytest.importorskip("triton")
    signature = {"out": "*i8", "packed": "*u8", "row_scales": "*fp32", "new_scales": "*fp32"}
    known = {"LAYOUT": layout_of(packing.row_bytes(3072), *packing), "RUNS": 128}
    kernel, known = (unpack_kernel, known) if PACKINGS[packing] else (operand_kernel, known | {"ROTATION": 256})
    assert "e4m3" not in compile_for_gpu(kernel, 80, signature, known).asm["ptx"].partition(".section")[0]
