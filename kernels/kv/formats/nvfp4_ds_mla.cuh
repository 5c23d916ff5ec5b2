// 512 e2m1 values, 64 e4m3 values, and an e4m3 scale for each 16 of the former.
#pragma once

struct Format {
  static constexpr bool WHOLE_ROWS = true;
  static constexpr int BLOCK = 16, ROPE_AT = 256, ROW_BYTES = 352;

  __device__ static int scale_at(int column) { return 320 + 8 * (column / BLOCK % 4) + column / BLOCK / 4; }

  __device__ static float value(const char* row, const char*, int column) {
    if (column >= LATENT_DIM) return from_e4m3(row[ROPE_AT + column - LATENT_DIM]);
    return from_e2m1(row[column / 2] >> column % 2 * 4) * from_e4m3(row[scale_at(column)]);
  }

  __device__ static void store(char* row, char*, const Cache&, const TokenVector& vector, uint4 data) {
    float x[VEC];
    unpack(data, x);
    if (vector.is_first_part) {
      const BlockRange range(x, BLOCK / VEC);
      const unsigned char scale =
          range.has_nan ? E4M3_NAN : to_e4m3(fmaxf(range.largest / E2M1_MAX, 0x1p-9f));
      store_bytes(row + vector.column / 2, quantise<4>(x, from_e4m3(scale)), VEC / 2);
      if (vector.column % BLOCK == 0) row[scale_at(vector.column)] = scale;
    } else if (vector.column < ROPE_DIM) {
      store_bytes(row + ROPE_AT + vector.column, quantise<8>(x, 1), VEC);
    }
  }
};
