// An indexer's first launch: stores the new keys that this rank owns, and readies the queries for scoring.
//
// Defines: DIM, FORMAT, HELD_HEADS.
#include "select/index_keys.cuh"
#include "select/index_queries.cuh"

constexpr int THREADS = BLOCK_THREADS, WARPS = THREADS / 32;

// By a whole warp.
__device__ void pack_heads(const IndexQueries& q, int row, int first_head, HeadGroup& group) {
  const int lane = threadIdx.x % 32, head = first_head + lane / 4;
  const float weight = head < q.heads ? q.weights(row, head) : 0;
  float x[16 * UNITS], largest = 0;
  load_blocks<UNITS>(q, row, head, lane % 4 * 16 * UNITS, x);
#pragma unroll
  for (const float each : x) largest = fmaxf(largest, fabsf(each));
  const int excess = max(int(__float_as_uint(max_over_lanes(largest, 1, 4)) >> 23) - 127 - 14, -126);
#pragma unroll
  for (float& each : x) each *= power_of_two(-excess);
#pragma unroll
  for (int i = 0; i < 2 * STEPS; ++i) group.matrices[i / 2][i % 2][lane] = pack_word<Half>(x + 2 * i);
  if (lane % 4 == 0) group.weights[lane / 4] = weight * power_of_two(excess);
}

// The first warps take a group of heads each, and the rest one of the `new_rows` keys. `masks`, which
// is [rows] of Mask, gets the keys that each query sees.
extern "C" __global__ void __launch_bounds__(THREADS)
    prepare(IndexQueries q, Rows rows, unsigned char* packed, int* masks, View<Elem, 2> keys, int new_rows,
            Cache cache, Plan plan) {
  const int warp = blockIdx.x * WARPS + threadIdx.x / 32, groups = head_groups(q.heads), row = warp / groups;
  pdl_launch_dependents();
  if (row < q.rows) {
    const Query query = query_in(plan, rows.first + row, rows.batch);
    pdl_wait();
    if (warp % groups == 0) reinterpret_cast<Mask*>(masks)[row] = query.keys;
    if (query.table >= 0) pack_heads(q, row, warp % groups * 8, reinterpret_cast<HeadGroup*>(packed)[warp]);
    return;
  }
  const int new_row = warp - q.rows * groups;
  const Slot token = new_row < new_rows ? slot_in(plan, new_row, new_rows) : Slot{-1};
  pdl_wait();
  if (token.page >= cache.pages) report(plan.status, PAGE_OUTSIDE);
  if (unsigned(token.page) < unsigned(cache.pages))
    IndexKey{cache.k.at(token.page, token.slot), cache.v.at(token.page, token.slot)}.store(
        row_of(keys, DIM, new_row));
}
