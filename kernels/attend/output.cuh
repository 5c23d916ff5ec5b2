// The end of a split, for loops in which one warp has a row's whole softmax.
#pragma once

#include "attend/results.cuh"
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
  const SplitResults own{results, plan, split, false};  // statistics never go to the outbox
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + 8 * half + lane / 4;
    if (lane % 4 == 0 && row < split.rows) own.stats(row) = rows.stats(half, scoring);
  }
}

// A peer may be polling `to`. The vector cannot hold its sentinel, since `cvt` makes only one NaN, 0x7fff.
// Sparse attention writes about as much as it reads, so its results too must be the first to leave L2.
__device__ inline void store_result(uint4* to, uint4 v) {
  SPARSE ? store_system(to, v, l2_policy(true)) : store_system(to, v);
}

// Eight lanes copy VECTORS vectors from each of ROWS rows, `step` apart, of a tile of normalised output. The
// rows start at `staged_row` there, and at `first_row` in the split, whose vectors start at `first_vector`.
// The whole warp must call it.
template <int ROWS, int VECTORS, class TileType>
__device__ inline void write_rows(const TileType& staged, int staged_row, int first_row, int step,
                                  int first_vector, const SplitResults& results) {
  constexpr int PIECES = ceil_div(VECTORS, OUTBOX_PIECE);
  static_assert(ROWS * PIECES <= 8, "each lane finds where one piece goes");
  const unsigned own = thread_index() % 8;
  const int row = min(first_row + int(own / PIECES % ROWS) * step, results.split.rows - 1);
  const long long found = (long long)results.out(row, first_vector + own % PIECES * OUTBOX_PIECE);
  uint4* to[ROWS][PIECES];
#pragma unroll
  for (int i = 0; i < ROWS * PIECES; ++i)
    to[i / PIECES][i % PIECES] = (uint4*)__shfl_sync(WHOLE_WARP, found, i, 8) + own;
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    if (first_row + i * step >= results.split.rows) break;
    const unsigned from = staged.at(0, staged_row + i * step, own);
    uint4 vectors[ceil_div(VECTORS, 8)];
#pragma unroll
    for (int vector = 0; vector < VECTORS; vector += 8)
      vectors[vector / 8] = load_shared(from + vector / 8 * staged.PANEL_BYTES);
#pragma unroll
    for (int vector = 0; vector < VECTORS; vector += 8)
      if (vector + own < VECTORS)
        store_result(to[i][vector / OUTBOX_PIECE] + vector % OUTBOX_PIECE, vectors[vector / 8]);
  }
}

// THREADS threads, of which this is number `thread`, write ROWS rows of a tile of normalised output from
// `first_row` on, as far as the split has them.
template <int THREADS, int ROWS, int TILE_ROWS, int DIM>
__device__ inline void write_staged_rows(const Tile<TILE_ROWS, DIM>& staged, int first_row, unsigned thread,
                                         const SplitResults& results) {
  constexpr int STEP = THREADS / 8;
  const int row = first_row + thread / 8;
  write_rows<ceil_div(ROWS, STEP), DIM / VEC>(staged, row, row, STEP, 0, results);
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
  write_rows<4, VECTORS>(staged, staged_row + lane / 8, first_row + lane / 8, 4, column / VEC,
                         {results, plan, split});
  __syncwarp();
}
