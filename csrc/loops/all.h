// The loops, written once over the vector functions of an instruction set. Each file in isa/ includes them in an
// unnamed namespace, so no two sets share a symbol. They use no standard library, for the same reason.

// clang-format off
#include "numbers.h"
#include "rows.h"
#include "decode.h"
#include "dequantize.h"
#include "encode.h"
#include "quantize.h"
#include "epilogue.h"
#include "dot_float.h"
#include "dot_integer.h"
#include "gemv.h"
#include "gemv_transposed.h"
#include "gemm.h"
// clang-format on

void matmul(const Pool& pool, const Product& product) {
    if (product.m > (product.transposed ? kMaxTransposedBatch : kMaxGemvBatch) || product.k == 0) gemm(pool, product);
    else if (product.transposed) gemv_transposed(pool, product);
    else gemv(pool, product);
}
