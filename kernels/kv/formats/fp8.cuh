// e4m3, with one scale for all keys and one for all values, or one of each for every KV head.
#pragma once

struct Format {
  static constexpr bool WHOLE_ROWS = false;

  __device__ static float value(const char* row, const char*, int column) { return from_e4m3(row[column]); }

  __device__ static void store(char* k, char* v, const Cache& cache, const TokenVector& vector, uint4 data) {
    float x[VEC];
    unpack(data, x);
    store_bytes((vector.is_first_part ? k : v) + vector.column, quantise<8>(x, scale_of(cache, vector)),
                min(VEC, vector.dim - vector.column));
  }
};
