// Packs floats into words and 16-byte vectors, and back.
#pragma once

#include "common/ptx.cuh"
#include "common/row.cuh"

// Rounds the floats that fill one 32-bit word.
template <class T = Elem>
__device__ inline unsigned pack_word(const float* x) {
  if constexpr (sizeof(T) == 4) {
    return __float_as_uint(x[0]);
  } else {
#if __CUDA_ARCH__ >= 800
    unsigned word;
    if constexpr (IS_HALF<T>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(x[1]), "f"(x[0]));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(x[1]), "f"(x[0]));
    }
    return word;
#else
    return T(x[0]).bits | unsigned(T(x[1]).bits) << 16;
#endif
  }
}

__device__ inline unsigned pack_word_saturating(const float (&pair)[2]) {
  const float limited[2] = {saturated(pair[0]), saturated(pair[1])};
  return pack_word(limited);
}

template <class T = Elem>
__device__ inline void unpack_word(unsigned word, float* x) {
  if constexpr (sizeof(T) == 4) {
    x[0] = __uint_as_float(word);
  } else {
    T low, high;
    low.bits = word;
    high.bits = word >> 16;
    x[0] = float(low);
    x[1] = float(high);
  }
}

__device__ inline uint4 pack(const float (&x)[VEC]) {
  return {pack_word(x), pack_word(x + VEC / 4), pack_word(x + VEC / 2), pack_word(x + 3 * VEC / 4)};
}

// `x` times `factor`.
__device__ inline uint4 pack_saturating(const float (&x)[VEC], float factor = 1) {
  float limited[VEC];
#pragma unroll
  for (int i = 0; i < VEC; ++i) limited[i] = saturated(x[i] * factor);
  return pack(limited);
}

template <class T = Elem>
__device__ inline void unpack(uint4 v, float (&x)[VEC]) {
  unpack_word<T>(v.x, x);
  unpack_word<T>(v.y, x + VEC / 4);
  unpack_word<T>(v.z, x + VEC / 2);
  unpack_word<T>(v.w, x + 3 * VEC / 4);
}

// A NaN in every element, whatever the type.
__device__ inline uint4 nan_vector() { return splat(0x7fff7fffu); }
