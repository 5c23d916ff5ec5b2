// Floats of 8 and 4 bits. Encoding rounds to nearest, ties to even, and saturates.
#pragma once

#include "common/vector.cuh"

struct E4m3 {
  unsigned char bits;
};

constexpr float E4M3_MAX = 448, E2M1_MAX = 6;
constexpr unsigned E4M3_NAN = 0x7f;

// The exponent and mantissa of a magnitude that the format can hold.
template <int MANTISSA_BITS, int BIAS>
__device__ inline unsigned minifloat_bits(float magnitude) {
  constexpr int DROPPED = 23 - MANTISSA_BITS;
  if (magnitude * (1 << BIAS - 1) < 1) return __float2uint_rn(magnitude * (1 << BIAS - 1 + MANTISSA_BITS));
  const unsigned word = __float_as_uint(magnitude) - (127 - BIAS << 23);
  return word + (1 << DROPPED - 1) - 1 + (word >> DROPPED & 1) >> DROPPED;
}

// The second value gives the second byte.
__device__ inline unsigned to_e4m3(float first, float second = 0) {
#if __CUDA_ARCH__ >= 890
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
#else
  const auto byte = [](float x) {
    return x != x ? E4M3_NAN
                  : minifloat_bits<3, 7>(fminf(fabsf(x), E4M3_MAX)) | __float_as_uint(x) >> 31 << 7;
  };
  return byte(first) | byte(second) << 8;
#endif
}

// e2m1 has no NaN, which becomes 0. Its block's scale must keep it visible.
__device__ inline unsigned to_e2m1(float x) {
  return x != x ? 0 : minifloat_bits<1, 1>(fminf(fabsf(x), E2M1_MAX)) | __float_as_uint(x) >> 31 << 3;
}

// Two e4m3 values as two float16, which hold them exactly.
__device__ inline unsigned e4m3_pair_to_halves(unsigned short pair) {
  unsigned halves = 0;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
#else
  const unsigned apart = __byte_perm(pair, 0, 0x4140), magnitudes = apart & 0x007f007f;
  const unsigned nans = (magnitudes + 0x00010001 & 0x00800080) * 0xf8;
  asm("mul.f16x2 %0, %1, %2;"
      : "=r"(halves)
      : "r"(magnitudes << 7 | apart << 8 & 0x80008000 | nans), "r"(0x5c005c00));
#endif
  return halves;
}

// The same for the lower or the upper pair of a word. The instruction reads either where it lies.
__device__ inline unsigned e4m3_pair_to_halves(unsigned word, bool upper) {
  unsigned short pairs[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(word));
  return e4m3_pair_to_halves(pairs[upper]);
}

// The four e4m3 values of a word.
__device__ inline void from_e4m3(unsigned word, float* x) {
  unpack_word<Half>(e4m3_pair_to_halves(word), x);
  unpack_word<Half>(e4m3_pair_to_halves(word >> 16), x + 2);
}

__device__ inline float from_e4m3(unsigned char bits) {
  float x[2];
  unpack_word<Half>(e4m3_pair_to_halves(bits), x);
  return x[0];
}

// Of the lowest four bits.
__device__ inline float from_e2m1(unsigned bits) {
  const float magnitude = 0.5f * (0xc8643210u >> bits % 8 * 4 & 15);
  return bits & 8 ? -magnitude : magnitude;
}

__device__ inline float from_e8m0(unsigned char exponent) {
  return exponent == 255 ? NOT_A_NUMBER : __uint_as_float(exponent ? exponent << 23 : 1 << 22);
}

// For an exponent from -126 to 127.
__device__ inline float power_of_two(int exponent) { return __int_as_float(exponent + 127 << 23); }

// The least power of two that is not below `x`, which must be normal and positive.
__device__ inline float power_of_two_from(float x) {
  return __uint_as_float(__float_as_uint(x) + 0x7fffff & 0xff800000);
}

// The scale that DeepSeek's formats give e4m3 values of magnitudes up to `largest`. They differ in `least`.
__device__ inline float e4m3_scale(float largest, float least) {
  return power_of_two_from(fmaxf(largest / E4M3_MAX, least));
}

// What a block of values needs to know of itself. Each of `lanes` neighbouring lanes has a vector of it.
struct BlockRange {
  float largest = 0;  // magnitude, NaN aside
  bool has_nan = false;

  __device__ BlockRange(const float (&x)[VEC], int lanes) {
#pragma unroll
    for (int i = 0; i < VEC; ++i) largest = fmaxf(largest, fabsf(x[i])), has_nan |= x[i] != x[i];
    for (int bit = 1; bit < lanes; bit *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, bit));
      has_nan |= __shfl_xor_sync(WHOLE_WARP, has_nan, bit);
    }
  }
};

// A vector's values over `scale`, BITS bits each, with the first lowest.
template <int BITS>
__device__ inline unsigned long long quantise(const float (&x)[VEC], float scale) {
  unsigned long long bits = 0;
#pragma unroll
  for (int i = 0; i < VEC; ++i)
    bits |= 1ull * (BITS == 8 ? to_e4m3(x[i] / scale) : to_e2m1(x[i] / scale)) << BITS * i;
  return bits;
}

// Quantised rows may lie at any address.
__device__ inline void store_bytes(char* to, unsigned long long bits, int count) {
  if (count == 8 && reinterpret_cast<unsigned long long>(to) % 8 == 0) {
    *reinterpret_cast<unsigned long long*>(to) = bits;
  } else {
    for (int i = 0; i < count; ++i) to[i] = bits >> 8 * i;
  }
}

template <class Bits>
__device__ inline Bits load_bytes(const char* from) {
  if (reinterpret_cast<unsigned long long>(from) % sizeof(Bits) == 0)
    return *reinterpret_cast<const Bits*>(from);
  Bits bits = 0;
#pragma unroll 1
  for (int i = 0; i < sizeof(Bits); ++i) bits |= Bits(static_cast<unsigned char>(from[i])) << 8 * i;
  return bits;
}

__device__ inline float load_bfloat16(const char* from) {
  return __uint_as_float(load_bytes<unsigned short>(from) << 16);
}

__device__ inline void store_bfloat16(char* to, const float (&x)[VEC]) {
#pragma unroll
  for (int i = 0; i < VEC; i += 2)
    store_bytes(to + 2 * i, BFloat16(x[i]).bits | unsigned(BFloat16(x[i + 1]).bits) << 16, 4);
}
