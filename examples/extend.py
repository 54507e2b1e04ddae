"""Adds a format and an op from outside the package."""

import torch

import blocktensor as bt

# A record is all that a format takes. The C++ kernels and every op work from its numbers.
bt.register_format(
    bt.Format("int3", element="int3", block_size=(64,), scale_dtype=torch.float16, scale_rule="asymmetric")
)


def row_errors_meta(quantized, original):
    """Checks the arguments and names the result, without reading a value."""
    if quantized.ndim != 2 or quantized.shape != original.shape:
        raise ValueError(f"row_errors: shapes {quantized.shape} and {original.shape}; pass two equal matrices")
    return quantized.shape[:1], original.dtype


def row_errors_kernel(quantized, original, *, out):
    """Only fills `out`, which is dense and has the right shape."""
    torch.linalg.vector_norm(quantized - original, dim=1, out=out)


row_errors = bt.define_op("row_errors", row_errors_meta, row_errors_kernel)

weight = torch.randn(8, 256, generator=torch.Generator().manual_seed(0))
q = bt.quantize(weight, "int3")
print(q, f"takes {q.nbytes * 8 / q.numel()} bits per value")
print("functional:", row_errors(q, weight))
print("into a buffer:", row_errors(q[:, 100:], weight[:, 100:], out=torch.empty(8)))
print("into a quantized buffer:", row_errors(q, weight, out=bt.quantize(torch.zeros(8), "mxfp8")))
print("on the meta device:", row_errors(q.to("meta"), weight.to("meta")))
