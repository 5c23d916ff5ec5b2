// The element type of this instantiation (-DELEM=...), and its conversions to and from float.
#pragma once

struct Half {
  unsigned short bits;

  Half() = default;
  __device__ explicit Half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }

  __device__ explicit operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

struct BFloat16 {
  unsigned short bits;

  BFloat16() = default;
  __device__ explicit BFloat16(float x) {
    const unsigned word = __float_as_uint(x);
    bits = x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;  // to nearest, ties to even
  }

  __device__ explicit operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

template <class T>
constexpr bool IS_HALF = false;
template <>
constexpr bool IS_HALF<Half> = true;

using Elem = ELEM;

// Elements in a vector. Kernels move data in 16-byte vectors, held as uint4.
constexpr int VEC = 16 / sizeof(Elem);

#define NEGATIVE_INFINITY __uint_as_float(0xff800000u)
#define NOT_A_NUMBER __uint_as_float(0x7fffffffu)

// A result that roundings on its way have pushed past float16's largest value must not become infinite.
// Infinities and NaN stay as they are.
__device__ inline float saturated(float x) {
  return IS_HALF<Elem> && fabsf(x) > 65504 && fabsf(x) < -NEGATIVE_INFINITY ? copysignf(65504, x) : x;
}

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
__device__ inline int wrapped(int a, int n) { return a < n ? a : a - n; }  // a % n, for a below 2 n
