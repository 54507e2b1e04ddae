// The loops, written once over the vector functions of an instruction set. Each file in isa/ includes them in an
// unnamed namespace, so no two sets share a symbol. They use no functions of the standard library, for the same reason.

// clang-format off
#include "shuffles.h"
#include "numbers.h"
#include "rows.h"
#include "decode.h"
#include "dequantize.h"
#include "encode.h"
#include "search.h"
#include "quantize.h"
#include "epilogue.h"
#include "cells.h"
#include "underflow.h"
#include "integers.h"
#include "turns.h"
#include "dot_float.h"
#include "dot_integer.h"
#include "gemv.h"
#include "gemm.h"
#include "gemm_integer.h"
#include "dot_bfloat16.h"
#include "matmul.h"
// clang-format on
