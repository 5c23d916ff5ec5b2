// 448 e4m3 values and 64 bfloat16 values. A second array has an e8m0 scale for each 64 of the former.
#pragma once

struct Format {
  static constexpr bool WHOLE_ROWS = true;
  static constexpr int BLOCK = 64, QUANTISED = 448;

  // Rounded to the element type, as tensor cores must have it.
  __device__ static float value(const char* row, const char* scales, int column) {
    const float x = column < QUANTISED ? from_e4m3(row[column]) * from_e8m0(scales[column / BLOCK])
                                       : load_bfloat16(row + 2 * column - QUANTISED);
    return float(Elem(saturated(x)));
  }

  __device__ static void store(char* row, char* scales, const Cache&, const TokenVector& vector, uint4 data) {
    float x[VEC];
    unpack(data, x);
    const float scale = e4m3_scale(BlockRange(x, BLOCK / VEC).largest, 1e-4f / E4M3_MAX);
    const bool is_quantised = vector.column < QUANTISED;
    if (vector.column % BLOCK == 0)
      scales[vector.column / BLOCK] = is_quantised ? __float_as_uint(scale) >> 23 : 0;
    if (is_quantised) return store_bytes(row + vector.column, quantise<8>(x, scale), VEC);
    store_bfloat16(row + 2 * vector.column - QUANTISED, x);
  }
};
