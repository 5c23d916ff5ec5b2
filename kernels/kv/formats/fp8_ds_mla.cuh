// 512 e4m3 values, a float32 scale for each 128 of them, and 64 bfloat16 values.
#pragma once

struct Format {
  static constexpr bool WHOLE_ROWS = true;
  static constexpr int BLOCK = 128, SCALES_AT = 512, ROPE_AT = 528;

  // Rounded to the element type, as tensor cores must have it. With our own scales that changes nothing.
  __device__ static float value(const char* row, const char*, int column) {
    return float(Elem(saturated(unrounded(row, column))));
  }

  __device__ static float unrounded(const char* row, int column) {
    if (column >= LATENT_DIM) return load_bfloat16(row + ROPE_AT + 2 * (column - LATENT_DIM));
    return from_e4m3(row[column]) *
           __uint_as_float(load_bytes<unsigned>(row + SCALES_AT + column / BLOCK * 4));
  }

  __device__ static void store(char* row, char*, const Cache&, const TokenVector& vector, uint4 data) {
    float x[VEC];
    unpack(data, x);
    if (vector.is_first_part) {
      const float scale = e4m3_scale(BlockRange(x, BLOCK / VEC).largest, 1e-4f);
      const float factor = 1 / scale;  // exact, and far quicker than a division each
#pragma unroll
      for (float& each : x) each *= factor;
      store_bytes(row + vector.column, quantise<8>(x, 1), VEC);
      if (vector.column % BLOCK == 0)
        store_bytes(row + SCALES_AT + vector.column / BLOCK * 4, __float_as_uint(scale), 4);
    } else if (vector.column < ROPE_DIM) {
      store_bfloat16(row + ROPE_AT + 2 * vector.column, x);
    }
  }
};
