"""Compiles the Triton kernels for sm_80 and sm_90, with no device: `python -m tests.triton_ahead [FORMAT ...]`."""

import sys
from functools import partial

import torch
import torch.nn.functional as F
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

import blocktensor as bt
from blocktensor._kernels import select
from blocktensor._kernels import triton as backend


def _type_of(value):
    if isinstance(value, tuple):
        return tuple(map(_type_of, value))
    return "i32" if type(value) is int else mangle_type(value)


def compile_launch(label, kernel, programs, device, *args):
    """In place of a launch."""
    given = list(zip(kernel.params, args, strict=True))
    constants = {param.name: arg for param, arg in given if param.is_constexpr or arg is None}
    signature = {param.name: "constexpr" if param.name in constants else _type_of(arg) for param, arg in given}
    for capability in (80, 90):
        target = GPUTarget("cuda", capability, 32)
        compiled = triton.compile(ASTSource(kernel, signature, constants), target, {"enable_fp_fusion": False})
        print(label, kernel.__name__, f"sm_{capability}", len(compiled.asm["cubin"]))


def main(names):
    for number, name in enumerate(names or bt.formats()):
        dtype = (torch.bfloat16, torch.float16, torch.float32)[number % 3]
        dense = torch.randn(256, 256, dtype=dtype)
        q, backend.launch = bt.quantize(dense, name), partial(compile_launch, name)
        with select.use(backend):
            bt.quantize(dense, name)
            F.embedding(torch.tensor([0]), q)
            q[:, 3:].clone().dequantize()
            for batch in (1, 16):
                F.linear(dense[:batch], q, dense[0])
            dense @ q


if __name__ == "__main__":
    main(sys.argv[1:])
