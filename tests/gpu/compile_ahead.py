"""Compiles the Triton kernels for sm_80 and sm_90, with no device: `python -m tests.gpu.compile_ahead [FORMAT ...]`."""

import sys
from functools import partial

import torch
import torch.nn.functional as F
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import blocktensor as bt
from blocktensor import train
from blocktensor._kernels import select
from blocktensor._kernels import triton as backend


def compile_launch(label, kernel, programs, device, *args, warps=4):
    """In place of a launch, with the arguments specialized as a launch would."""
    for capability in (80, 90):
        target, given = GPUTarget("cuda", capability, 32), {"enable_fp_fusion": False, "num_warps": warps}
        compiler = make_backend(target)
        bound = create_function_from_signature(kernel.signature, kernel.params, compiler)(*args, **given)
        options, *source = kernel._pack_args(compiler, given, *bound)
        compiled = triton.compile(ASTSource(kernel, *source), target, vars(options))
        print(label, kernel.__name__, f"sm_{capability}", len(compiled.asm["cubin"]))


def main(names):
    for number, name in enumerate(names or bt.formats()):
        dtype = (torch.bfloat16, torch.float16, torch.float32)[number % 3]
        dense = torch.randn(256, 256, dtype=dtype)
        q, backend.launching.launch = bt.quantize(dense, name), partial(compile_launch, name)
        with select.use(backend):
            bt.quantize(dense, name)
            bt.quantize(dense, name, rounding="stochastic")
            F.embedding(torch.tensor([0]), q)
            q[:, 3:].clone().dequantize()
            for batch in (1, 16):
                F.linear(dense[:batch], q, dense[0])
            dense[:16] @ q
            if number < 6:
                parameter = torch.nn.Parameter(dense)
                parameter.grad = dense
                train.AdamW([parameter], state_bits=(8, 4)[number % 2]).step()
            if number == 0:
                F.scaled_dot_product_attention(dense[:1, :64], q[:, :64], dense[:, :64])


if __name__ == "__main__":
    main(sys.argv[1:])
