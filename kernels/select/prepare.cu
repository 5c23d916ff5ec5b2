// An indexer's first launch: stores the new keys that this rank owns, and readies the queries for scoring.
//
// Defines: DIM, FORMAT, HELD_TILES.
#include "select/index_keys.cuh"
#include "select/index_queries.cuh"

constexpr int THREADS = BLOCK_THREADS, WARPS = THREADS / 32;

// By a whole warp.
__device__ void pack_heads(const IndexQueries& q, int row, int first_head, HeadTile& tile) {
  const int lane = threadIdx.x % 32;
  float x[2][UNITS][16], weights[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = first_head + 8 * half + lane / 4;
    weights[half] = head < q.heads ? q.weights(row, head) : 0;
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit)
      load_block(q, row, head, (lane % 4 * UNITS + unit) * 16, x[half][unit]);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 16 * UNITS; ++i) largest = fmaxf(largest, fabsf(x[half][i / 16][i % 16]));
    const int excess = max(int(__float_as_uint(max_over_lanes(largest, 1, 4)) >> 23) - 127 - 14, -126);
#pragma unroll
    for (int i = 0; i < 16 * UNITS; ++i) x[half][i / 16][i % 16] *= power_of_two(-excess);
    weights[half] *= power_of_two(excess);
  }
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const auto pair = [&](int half, int at) {
      return pack_word<Half>(&x[half][step / 4][step % 4 * 4 + at]);
    };
    tile.fragments[step][lane] = {pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)};
  }
  if (lane % 4 == 0) tile.weights[lane / 4] = {weights[0], weights[1]};
}

// The first warps take a tile of heads each, and the rest one of the `new_rows` keys. `lengths` gets how many
// keys each query sees.
extern "C" __global__ void __launch_bounds__(THREADS)
    prepare(IndexQueries q, Rows rows, unsigned char* packed, int* lengths, View<Elem, 2> keys, int new_rows,
            Cache cache, Plan plan) {
  const int warp = blockIdx.x * WARPS + threadIdx.x / 32, tiles = head_tiles(q.heads), row = warp / tiles;
  if (row < q.rows) {
    const Token token = token_in(plan, rows.first + row, rows.batch);
    pdl_wait_and_launch_dependents();
    if (warp % tiles == 0) lengths[row] = local_length(plan, token.position + 1);
    if (token.position >= 0) pack_heads(q, row, warp % tiles * 16, reinterpret_cast<HeadTile*>(packed)[warp]);
    return;
  }
  const int new_row = warp - q.rows * tiles;
  const Token token = new_row < new_rows ? token_in(plan, new_row, new_rows) : Token{-1};
  pdl_wait_and_launch_dependents();
  if (token.page >= cache.pages) report(plan.status, PAGE_OUTSIDE);
  if (unsigned(token.page) < unsigned(cache.pages))
    IndexKey{cache.k.at(token.page, token.slot), cache.v.at(token.page, token.slot)}.store(
        row_of(keys, DIM, new_row));
}
