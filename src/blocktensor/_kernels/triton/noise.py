"""The noise of stochastic rounding. The module of the same name in the package above is the definition."""

import triton
import triton.language as tl


@triton.jit
def noise_bits(seed, index):
    """16 random bits for each int64 index, as int32."""
    key = seed.to(tl.uint64) + ((index >> 32) + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9
    key = (key ^ key >> 27) * 0x94D049BB133111EB
    key ^= key >> 31
    low = index.to(tl.uint32)
    x = (low >> 1) * 0x9E3779B9 + key.to(tl.uint32)
    x = (x ^ x >> 16) * 0x21F0AAAD + (key >> 32).to(tl.uint32)
    x = (x ^ x >> 15) * 0x735A2D97
    return ((x ^ x >> 15) >> (low & 1) * 16 & 0xFFFF).to(tl.int32)
