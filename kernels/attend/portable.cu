// Attention in plain float arithmetic, for whatever no fast loop takes: any type, width, alignment and
// size of work tile, from sm_70 on.
//
// Defines: QK_DIM, V_DIM, BIASED, FORMAT, SPARSE.
//
// A warp takes a few rows. For the scores a lane takes a key; for the output it takes columns.
#include "attend/results.cuh"
#include "common/scores.cuh"
#include "kv/format.cuh"
#include "kv/paged.cuh"

constexpr int WARPS = 8;
constexpr int WARP_ROWS = 4;
constexpr int SIDE = 32;      // keys in a tile, and rows in a pass
constexpr int COLUMNS = 128;  // columns in shared memory at a time
constexpr int LANE_COLUMNS = ceil_div(V_DIM, 32);
static_assert(WARPS * WARP_ROWS == SIDE, "the warps cover a pass");

using Slab = float[SIDE][COLUMNS + 1];

// Widens this warp's rows of a slab, from `column` on. Lane i knows where row i is, and any scales of a
// stored one; null gives zeros.
template <bool STORED>
__device__ void fill(Slab& slab, const char* known, const char* known_scales, int column, int dim) {
#pragma unroll
  for (int i = 0; i < WARP_ROWS; ++i) {
    const int row = threadIdx.x / 32 * WARP_ROWS + i;
    const char* from = (const char*)__shfl_sync(WHOLE_WARP, (long long)known, row);
    const char* scales = (const char*)__shfl_sync(WHOLE_WARP, (long long)known_scales, row);
#pragma unroll
    for (int at = threadIdx.x % 32; at < COLUMNS; at += 32)
      slab[row][at] = !from || column + at >= dim ? 0.f
                      : STORED                    ? Format::value(from, scales, column + at)
                                                  : float(reinterpret_cast<const Elem*>(from)[column + at]);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    attend(View<Stored, 4> q, Divisor heads_per_rank, Rows rows, Cache cache, Plan plan, Scoring of_layer,
           const __grid_constant__ Results results) {
  __shared__ Slab query_slab, kv_slab;
  const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * WARP_ROWS;
  const Queries queries{q, heads_per_rank};
  pdl_wait_and_launch_dependents();

  for_each_split(plan, rows, [&](const KvSplit& split, bool) {
    const PagedRows paged{plan, cache, split};
    const Scoring scoring = scoring_of(of_layer, split);
    for (int pass = 0; pass < split.rows; pass += SIDE) {
      const char* query = pass + lane < split.rows ? queries.row(plan, split, pass + lane) : nullptr;
      const bool busy = pass + warp_row < split.rows;
      Softmax softmax[WARP_ROWS];
      float total[WARP_ROWS][LANE_COLUMNS] = {};
      const auto number = [&](int i) { return pass + warp_row + i; };
      const ScoreRule<WARP_ROWS, decltype(number)> rule(plan, scoring, split, number);

      for (int key = split.begin + lane; key - lane < split.end; key += SIDE) {
        const int2 found = paged.find(key);
        const char *keys = paged.row(cache.k, found), *second = paged.row(cache.v, found);
        const char *values = Format::WHOLE_ROWS ? keys : second,
                   *scales = Format::WHOLE_ROWS ? second : nullptr;
        float scores[WARP_ROWS] = {};
        for (int column = 0; column < QK_DIM; column += COLUMNS) {
          __syncthreads();
          fill<false>(query_slab, query, nullptr, column, QK_DIM);
          fill<true>(kv_slab, keys, scales, column, QK_DIM);
          __syncthreads();
          // Short sums, added up, keep float32 results within their limit at any width.
          for (int from = 0; busy && from < min(COLUMNS, QK_DIM - column); from += 16) {
#pragma unroll
            for (int i = 0; i < WARP_ROWS; ++i) {
              float dot = 0;
#pragma unroll
              for (int at = 0; at < 16; ++at)
                dot += query_slab[warp_row + i][from + at] * kv_slab[lane][from + at];
              scores[i] += dot;
            }
          }
        }

        const auto at = [&](int i, int) -> float& { return scores[i]; };
        rule.score<1>(plan, scoring, key, at);
        rule.mask<1>(plan, scoring, key, at);
#pragma unroll
        for (int i = 0; i < WARP_ROWS; ++i) {
          const float score = scores[i];
          const float factor = softmax[i].raise(max_over_lanes(score, 1, 32));
          scores[i] = softmax[i].add(score);
#pragma unroll
          for (int j = 0; j < LANE_COLUMNS; ++j) total[i][j] *= factor;
        }

#pragma unroll
        for (int column = 0; column < V_DIM; column += COLUMNS) {
          __syncthreads();
          fill<true>(kv_slab, values, scales, column, V_DIM);
          __syncthreads();
#pragma unroll 2
          for (int source = 0; busy && source < SIDE; ++source) {
#pragma unroll
            for (int i = 0; i < WARP_ROWS; ++i) {
              const float weight = __shfl_sync(WHOLE_WARP, scores[i], source);
#pragma unroll
              for (int at = 0; at < COLUMNS && column + at < V_DIM; at += 32)
                total[i][(column + at) / 32] += weight * kv_slab[source][at + lane];
            }
          }
        }
      }

#pragma unroll
      for (int i = 0; i < WARP_ROWS; ++i) {
        const int row = pass + warp_row + i;
        softmax[i].sum = sum_over_lanes(softmax[i].sum, 1, 32);
        if (row >= split.rows) continue;
        const SplitResults own{results, plan, split, false};  // it gets no outbox
        if (lane == 0) own.stats(row) = softmax[i];
        Elem* to = reinterpret_cast<Elem*>(own.out(row, 0));
#pragma unroll
        for (int j = 0; j < LANE_COLUMNS; ++j)
          if (32 * j + lane < V_DIM)
            to[32 * j + lane] =
                Elem(saturated(total[i][j] * (softmax[i].normaliser() * scoring.value_scale)));
      }
    }
  });
}
