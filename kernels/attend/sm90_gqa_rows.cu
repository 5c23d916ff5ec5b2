// The loop of sm90_gqa.cuh, fed row by row by cp.async. It takes any page size, and 8-bit caches.
//
// Defines: FORMAT (PLAIN or FP8). With FP8, QK_DIM and V_DIM are multiples of 16.
#include "attend/sm90_gqa.cuh"
#include "kv/rows.cuh"

#if FORMAT != PLAIN && FORMAT != FP8
#error "this kernel does not take this cache format"
#endif

// Two warps stream the keys and two the values. Each has half of every tile's rows.
struct RowProducer {
  static constexpr int WARPS_PER_PIPELINE = 2, OWN_ROWS = TILE_KEYS / 2, LOOKUPS = OWN_ROWS / 32;
  static constexpr int REGISTERS = 88, BATCH = OWN_ROWS;
  const Cache& cache;
  RowTiles<TILE_KEYS> tiles;

  template <bool VALUES, class TileType>
  __device__ void stream(Pipeline<STAGES>& pipeline, const char* stages, unsigned use, bool is_first) const {
    const PagedRows paged{tiles.plan, cache, tiles.split};
    const View<Stored, 4>& part = VALUES ? cache.v : cache.k;
    const int first_row = warp_index() % 2 * OWN_ROWS;
    const unsigned long long policy = l2_policy(tiles.split.reads_keys_alone(tiles.plan));
    const auto own_rows = [&](int tile, int row) {
      return TileType{stage_of<TileType>(stages, use + tile).at(first_row + row, 0, 0)};
    };
    int2 found[LOOKUPS];
    const auto find = [&](int tile, int i) {
      found[i] = paged.find(tiles.key(tile) + first_row + 32 * i + threadIdx.x % 32);
    };
#pragma unroll
    for (int i = 0; i < LOOKUPS; ++i) find(0, i);
    if (is_first) pdl_wait_and_launch_dependents();

    // A tile is widened while the next is on its way.
    for (int tile = 0; tile <= tiles.count; ++tile) {
      if (tile < tiles.count) {
        pipeline.producer_acquire(use + tile);
#pragma unroll
        for (int i = 0; i < LOOKUPS; ++i) {
          const char* from = paged.row(part, found[i]);
          find(tile + 1, i);
#pragma unroll
          for (int row = 0; row < 32; row += 8)
            start_rows(own_rows(tile, 32 * i + row), {from, row, part.data, policy});
        }
      }
      cp_async_commit();
      if (tile == 0) continue;
      cp_async_wait<1>();
#pragma unroll 1
      for (int row = 0; row < OWN_ROWS; row += BATCH) finish_rows<BATCH>(own_rows(tile - 1, row));
      pipeline.producer_commit(use + tile - 1);
    }
  }
};

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
    attend(View<Stored, 4> q, int heads_per_rank, Rows rows, Cache cache, Plan plan, Scoring scoring,
           Elem* out, Stats* stats, Elem* extra_out, Stats* extra_stats) {
  attend_gqa<RowProducer>({q, heads_per_rank}, rows, plan, scoring,
                          {out, stats, extra_out, extra_stats, V_DIM},
                          [&](const KvSplit& split) { return RowProducer{cache, {plan, split}}; });
}
