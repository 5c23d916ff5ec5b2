// Writes 16 e4m3 values, times a scale, to an even vector of a tile's row and the next.
#pragma once

#include "common/minifloat.cuh"

__device__ inline void widen(unsigned at, uint4 stored, float scale) {
  const auto vector = [&](unsigned low, unsigned high) {
    float x[VEC];
    from_e4m3(low, x);
    from_e4m3(high, x + 4);
    return pack_saturating(x, scale);
  };
  store_shared(at, vector(stored.x, stored.y));
  store_shared(at ^ 16, vector(stored.z, stored.w));
}

// Conversions through float would bound a fast loop. There is a way without them if this scale fits an
// element, and no product can overflow.
__device__ inline bool widens_quickly(float scale) {
  return float(Elem(scale)) == scale && fabsf(scale) <= (IS_HALF<Elem> ? 128 : 255);
}

// An e4m3's bits, put in the places of a bfloat16's, stand for 2**120 times less.
__device__ inline unsigned quick_factors(float scale) {
  const float factor = IS_HALF<Elem> ? scale : scale * 0x1p120f, twice[2] = {factor, factor};
  return pack_word(twice);
}

// A NaN does not survive that move, so the first element takes it over. It spoils the key's score all the
// same.
__device__ inline void widen_quickly(unsigned at, uint4 stored, unsigned factors) {
  const auto pair = [&](unsigned word, int half) {
    unsigned bits;
    if (IS_HALF<Elem>) {
      bits = e4m3_pair_to_halves(word >> 16 * half);
    } else {
      asm("prmt.b32 %0, %1, 0, %2;"
          : "=r"(bits)
          : "r"(word), "r"(half ? 0xb3a2 : 0x9180));  // extends the signs
      bits = bits << 4 & 0x87f087f0;
    }
    asm("mul.rn." ELEM_PTX "x2 %0, %0, %1;" : "+r"(bits) : "r"(factors));
    return bits;
  };
  const auto carries = [](unsigned word) { return (word & 0x7f7f7f7f) + 0x01010101; };
  const bool lost_nan =
      !IS_HALF<Elem> &&
      (carries(stored.x) | carries(stored.y) | carries(stored.z) | carries(stored.w)) & 0x80808080;
  store_shared(at, {lost_nan ? nan_vector().x : pair(stored.x, 0), pair(stored.x, 1), pair(stored.y, 0),
                    pair(stored.y, 1)});
  store_shared(at ^ 16, {pair(stored.z, 0), pair(stored.z, 1), pair(stored.w, 0), pair(stored.w, 1)});
}
