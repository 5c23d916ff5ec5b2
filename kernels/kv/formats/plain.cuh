// Elements as they are.
#pragma once

struct Format {
  static constexpr bool WHOLE_ROWS = false;

  __device__ static float value(const char* row, const char*, int column) {
    return float(reinterpret_cast<const Elem*>(row)[column]);
  }

  __device__ static void store(char* k, char* v, const Cache&, const TokenVector& vector, uint4 data) {
    Row{vector.is_first_part ? k : v, sizeof(Elem), vector.dim}.store(vector.column, data);
  }
};
