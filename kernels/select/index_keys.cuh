// How an indexer stores a key: its values in `cache.k` and its scales in `cache.v`.
//
// Defines: DIM (a multiple of 32), FORMAT.
#pragma once

#include "common/minifloat.cuh"
#include "kv/paged.cuh"

#if FORMAT != INDEX_FP8 && FORMAT != INDEX_MXFP4
#error "this kernel does not take this cache format"
#endif
constexpr bool MXFP4 = FORMAT == INDEX_MXFP4;

// A key with null rows is zero.
struct IndexKey {
  char* values = nullptr;
  char* scales = nullptr;

  // What multiplies the whole key, on top of what `load` gives.
  __device__ float scale() const {
    return MXFP4 || !values ? 1 : __uint_as_float(load_bytes<unsigned>(scales));
  }

  __device__ void load(int column, float (&x)[8]) const {
    if (MXFP4) {
      const unsigned bits = values ? load_bytes<unsigned>(values + column / 2) : 0;
      const float scale = values ? from_e8m0(scales[column / 32]) : 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = from_e2m1(bits >> 4 * i) * scale;
    } else {
      const unsigned long long bits = values ? load_bytes<unsigned long long>(values + column) : 0;
      from_e4m3(bits, x);
      from_e4m3(bits >> 32, x + 4);
    }
  }

  // By a whole warp.
  __device__ void store(const Row& key) const {
    constexpr int PASSES = ceil_div(DIM, 32 * VEC);
    const auto column_in = [](int pass) { return (32 * pass + threadIdx.x % 32) * VEC; };
    float x[PASSES][VEC], largest = 0;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      unpack(key.load(column_in(pass)), x[pass]);
      largest = fmaxf(largest, BlockRange(x[pass], 32).largest);
    }
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int column = column_in(pass);
      if (MXFP4) {
        const BlockRange range(x[pass], 32 / VEC);
        const float scale = power_of_two_from(fmaxf(range.largest / E2M1_MAX, 0x1p-126f));
        const unsigned char exponent = range.has_nan ? 255 : __float_as_uint(scale) >> 23;
        if (column < DIM)
          store_bytes(values + column / 2, quantise<4>(x[pass], from_e8m0(exponent)), VEC / 2);
        if (column < DIM && column % 32 == 0) scales[column / 32] = exponent;
      } else {
        const float scale = e4m3_scale(largest, 1e-4f / E4M3_MAX);
        if (column < DIM) store_bytes(values + column, quantise<8>(x[pass], scale), VEC);
        if (column == 0) store_bytes(scales, __float_as_uint(scale), 4);
      }
    }
  }
};

__device__ inline IndexKey key_at(const PagedRows& paged, int2 found) {
  return {const_cast<char*>(paged.row(paged.cache.k, found)),
          const_cast<char*>(paged.row(paged.cache.v, found))};
}

// NaN stays.
__device__ inline float relu(float x) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
#else
  return x < 0 ? 0 : x;
#endif
}
