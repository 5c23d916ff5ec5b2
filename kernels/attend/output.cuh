// The end of a piece, for loops in which one warp has a row's whole softmax.
#pragma once

#include "common/fragments.cuh"
#include "kv/tile.cuh"

// Writes the LSE of a warp's 16 rows from `first_row` on, and returns what normalises their output.
__device__ inline float2 write_lse(FragmentRows& rows, int first_row, const Plan& plan, const Piece& piece,
                                   const Scoring& scoring, const Results& results) {
  rows.join_sums();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + 8 * half + threadIdx.x % 32 / 4;
    if (threadIdx.x % 4 == 0 && row < piece.rows) results.lse_of(plan, piece, row) = rows.lse(half);
  }
  return {rows.normaliser(0, scoring), rows.normaliser(1, scoring)};
}

// Writes the first VECTORS vectors of a warp's accumulators to their rows, from `column` on. They pass
// through rows `staged_row` and on of `staged`, so that whole vectors go to global memory.
template <int VECTORS, int N, class TileType>
__device__ inline void write_output(const float (&out)[N][4], float2 normaliser, const TileType& staged,
                                    int staged_row, int first_row, int column, const Plan& plan,
                                    const Piece& piece, const Results& results) {
  const int lane = threadIdx.x % 32;
  if (first_row >= piece.rows) return;
#pragma unroll
  for (int n = 0; n < VECTORS; n += 2) {
    unsigned words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float factor = i % 2 ? normaliser.y : normaliser.x;
      const float pair[2] = {out[n + i / 2][i % 2 * 2] * factor, out[n + i / 2][i % 2 * 2 + 1] * factor};
      words[i] = pack_word(pair);
    }
    store_matrices(staged.at(staged_row, lane % 16, n + lane / 16), words);
  }
  __syncwarp();
#pragma unroll
  for (int row = lane / 8; row < 16; row += 4) {
    if (first_row + row >= piece.rows) break;
    uint4* to = reinterpret_cast<uint4*>(results.out_row(plan, piece, first_row + row) + column) + lane % 8;
#pragma unroll
    for (int vector = 0; vector < VECTORS; vector += 8)
      if (vector + lane % 8 < VECTORS)
        to[vector] = load_shared(staged.at(staged_row, row, vector + lane % 8));
  }
  __syncwarp();
}
