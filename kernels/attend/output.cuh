// The end of a split, for loops in which one warp has a row's whole softmax.
#pragma once

#include "common/fragments.cuh"
#include "kv/tile.cuh"

// Ends the softmax of a warp's 16 rows, and returns what normalises this lane's two.
template <class Weight>
__device__ inline float2 normalisers(FragmentRows<Weight>& rows, const Scoring& scoring) {
  rows.join_sums();
  return {rows.normaliser(0, scoring), rows.normaliser(1, scoring)};
}

// After that, writes the statistics of those rows, which start at `first_row`.
template <class Weight>
__device__ inline void write_stats(const FragmentRows<Weight>& rows, int first_row, const Plan& plan,
                                   const Scoring& scoring, const KvSplit& split, const Results& results) {
  const int lane = thread_index() % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + 8 * half + lane / 4;
    if (lane % 4 == 0 && row < split.rows) results.stats_of(plan, split, row) = rows.stats(half, scoring);
  }
}

// Sparse attention writes about as much as it reads, so its results too must be the first to leave L2.
__device__ inline void store_result(uint4* to, uint4 v) { SPARSE ? __stcs(to, v) : void(*to = v); }

// THREADS threads, of which this is number `thread`, write the split's rows of a tile of normalised output.
template <int THREADS, int ROWS, int DIM>
__device__ inline void write_staged_rows(const Tile<ROWS, DIM>& staged, unsigned thread, const Plan& plan,
                                         const KvSplit& split, const Results& results) {
  for (int row = thread / 8; row < split.rows; row += THREADS / 8) {
    uint4* to = reinterpret_cast<uint4*>(results.out_row(plan, split, row));
#pragma unroll
    for (int panel = 0; panel < staged.PANELS; ++panel)
      if (const int vector = 8 * panel + thread % 8; vector < DIM / VEC)
        store_result(to + vector, load_shared(staged.at(0, row, vector)));
  }
}

// Writes the first VECTORS vectors of a warp's accumulators to their rows, from `column` on. They pass
// through rows `staged_row` and on of `staged`, so that whole vectors go to global memory.
template <int VECTORS, int N, class TileType>
__device__ inline void write_output(const float (&out)[N][4], float2 normaliser, const TileType& staged,
                                    int staged_row, int first_row, int column, const Plan& plan,
                                    const KvSplit& split, const Results& results) {
  const int lane = thread_index() % 32;
  if (first_row >= split.rows) return;
#pragma unroll
  for (int n = 0; n < VECTORS; n += 2) {
    unsigned words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float factor = i % 2 ? normaliser.y : normaliser.x;
      const float pair[2] = {out[n + i / 2][i % 2 * 2] * factor, out[n + i / 2][i % 2 * 2 + 1] * factor};
      words[i] = pack_word_saturating(pair);
    }
    stmatrix(staged.at(staged_row, lane % 16, n + lane / 16), words);
  }
  __syncwarp();
#pragma unroll
  for (int row = lane / 8; row < 16; row += 4) {
    if (first_row + row >= split.rows) break;
    uint4* to = reinterpret_cast<uint4*>(results.out_row(plan, split, first_row + row) + column) + lane % 8;
#pragma unroll
    for (int vector = 0; vector < VECTORS; vector += 8)
      if (vector + lane % 8 < VECTORS)
        store_result(to + vector, load_shared(staged.at(staged_row, row, vector + lane % 8)));
  }
  __syncwarp();
}
