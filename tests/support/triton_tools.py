"""Runs and compiles Triton kernels on a machine with no GPU."""

import os
import re
import subprocess
import tempfile

import numpy as np
import torch

from diffusers_omni_quant.kernels.launcher import OPTIONS

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def correct_interpreter_rounding():
    """Triton's interpreter rounds to bfloat16 and E4M3 wrongly, and multiplies bfloat16's bits as integers."""
    import triton.language as tl
    from triton.runtime import interpreter

    dtypes = {
        tl.float32: torch.float32,
        tl.float16: torch.float16,
        tl.bfloat16: torch.bfloat16,
        tl.float8e4nv: torch.float8_e4m3fn,
    }
    unsigned = {1: np.uint8, 2: np.uint16, 4: np.uint32}

    def convert(values, source, target, rounding_mode):
        raw = torch.from_numpy(np.array(values).reshape(-1).view(np.uint8))
        floats = raw.view(dtypes[source]).float()
        if target == tl.float8e4nv:
            floats = floats.clamp(-448, 448)  # The GPU's conversion saturates.
        converted = floats.to(dtypes[target])
        return converted.view(torch.uint8).numpy().view(unsigned[converted.itemsize]).reshape(values.shape)

    def widened(operand):
        if operand.dtype.scalar != tl.bfloat16:
            return operand
        return interpreter.TensorHandle(convert(operand.data, tl.bfloat16, tl.float32, None).view("f4"), tl.float32)

    interpreter._convert_float, dot = convert, interpreter.InterpreterBuilder.create_dot
    interpreter.InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)


def speed_up_interpreter_flips():
    """A flip is a reduction by xor, which the interpreter would do one element at a time."""
    import triton.language as tl
    from triton.runtime.interpreter import ReduceOps

    generic = ReduceOps.generic_reduce

    def reduce(self, tensors):
        if self.combine_fn is not tl.standard._xor_combine:
            return generic(self, tensors)
        (tensor,) = tensors
        return self.to_tensor(
            np.bitwise_xor.reduce(tensor.handle.data, self.axis, keepdims=self.keep_dims), tensor.dtype
        )

    ReduceOps.generic_reduce = reduce


def compile_for_gpu(kernel, arch, signature, constants, **options):
    """Build `kernel` for `arch`, as 86 or "gfx1201". `signature` maps run-time arguments to types, as "*bf16"."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    types = {name: signature.get(name, "constexpr") for name in kernel.arg_names}
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, parameter in enumerate(kernel.params)
        if types[parameter.name].startswith(("*", "i32")) and not parameter.do_not_specialize
    }
    source = ASTSource(kernel, types, constants, aligned)
    target = GPUTarget("cuda" if isinstance(arch, int) else "hip", arch, 32)
    return triton.compile(source, target=target, options=OPTIONS | options)


def spilled_bytes(compiled):
    """What each thread keeps in memory for want of registers."""
    import triton

    if "amdgcn" in compiled.asm:
        return int(re.search(r"\.private_segment_fixed_size: *(\d+)", compiled.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(buffering=0) as binary:
        binary.write(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def split_fp8_pairs(ptx):
    """Registers that hold a converted FP8 pair and are read twice. ptxas 12.8 then reads another register."""
    pairs = re.findall(r"e4m3x2\.f32\s+(%rs\d+)", ptx)
    return [name for name in pairs if len(re.findall(rf"{name}\b", ptx)) > 2]
