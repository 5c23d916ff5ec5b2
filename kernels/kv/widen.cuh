// Turns 16 quantised values into elements, in registers.
#pragma once

#include "common/minifloat.cuh"

struct Block {
  uint4 low, high;
};

__device__ inline unsigned twice(float x) {
  const float pair[2] = {x, x};
  return pack_word(pair);
}

// Multiplies two pairs of elements. Before sm_90, bfloat16 has only the fused form, so -0 is added.
__device__ inline unsigned multiply_pairs(unsigned a, unsigned b) {
  asm("fma.rn." ELEM_PTX "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  return a;
}

// e4m3 values times any scale.
__device__ inline Block widen_e4m3(uint4 stored, float scale) {
  const auto vector = [&](unsigned low, unsigned high) {
    float x[VEC];
    from_e4m3(low, x);
    from_e4m3(high, x + 4);
    return pack_saturating(x, scale);
  };
  return {vector(stored.x, stored.y), vector(stored.z, stored.w)};
}

// Conversions through float would bound a fast loop. There is a way without them if this scale fits an
// element, and no product can overflow.
__device__ inline bool widens_quickly(float scale) {
  return float(Elem(scale)) == scale && fabsf(scale) <= (IS_HALF<Elem> ? 128 : 255);
}

// An e4m3's bits, put in the places of a bfloat16's, stand for 2**120 times less.
__device__ inline unsigned quick_factors(float scale) {
  return twice(IS_HALF<Elem> ? scale : scale * 0x1p120f);
}

// A NaN does not survive that move, so the factors take it over, and the whole block becomes NaN.
template <bool SCALED = true>
__device__ inline Block widen_quickly(uint4 stored, unsigned factors) {
  const auto carries = [](unsigned word) { return word + 0x01010101 ^ word; };  // only a NaN's reach its sign
  const unsigned nans = carries(stored.x) | carries(stored.y) | carries(stored.z) | carries(stored.w);
  if (!IS_HALF<Elem> && nans & 0x80808080) factors = nan_vector().x;
  const auto pair = [&](unsigned word, int half) {
    if (IS_HALF<Elem>) {
      const unsigned halves = e4m3_pair_to_halves(word, half);
      return SCALED ? multiply_pairs(halves, factors) : halves;
    }
    return multiply_pairs(prmt(word, 0, half ? 0xb3a2 : 0x9180) << 4 & 0x87f087f0, factors);
  };
  return {{pair(stored.x, 0), pair(stored.x, 1), pair(stored.y, 0), pair(stored.y, 1)},
          {pair(stored.z, 0), pair(stored.z, 1), pair(stored.w, 0), pair(stored.w, 1)}};
}

__device__ inline Block widen_e4m3(uint4 stored) { return widen_quickly<false>(stored, quick_factors(1)); }

// e2m1 values times a scale that is an e4m3, which is exact in either type. A value's three low bits select
// the bytes of its magnitude from tables of eight.
__device__ inline Block widen_e2m1(uint2 stored, float scale) {
  constexpr uint2 LOW = IS_HALF<Elem> ? uint2{0, 0} : uint2{0xc0800000, 0xc0804000};
  constexpr uint2 HIGH = IS_HALF<Elem> ? uint2{0x3e3c3800, 0x46444240} : uint2{0x3f3f3f00, 0x40404040};
  const unsigned factors = twice(scale);
  const auto vector = [&](unsigned word) {
    unsigned pairs[4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned magnitudes = (word & 0x77777777) >> 16 * half;
      const unsigned signs = prmt(word << 4, word, half ? 0x7362 : 0x5140) & 0x80808080;
      const unsigned low = IS_HALF<Elem> ? 0 : prmt(LOW.x, LOW.y, magnitudes);
      const unsigned high = prmt(HIGH.x, HIGH.y, magnitudes) | signs;
      pairs[2 * half] = multiply_pairs(prmt(low, high, 0x5140), factors);
      pairs[2 * half + 1] = multiply_pairs(prmt(low, high, 0x7362), factors);
    }
    return uint4{pairs[0], pairs[1], pairs[2], pairs[3]};
  };
  return {vector(stored.x), vector(stored.y)};
}
