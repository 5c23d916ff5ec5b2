// The loop of sm90_mla.cuh, fed row by row by cp.async. It takes any page size, sparse attention and
// quantised caches.
//
// Defines: FORMAT, SPARSE. With FP8, QK_DIM is a multiple of 16.
#include "attend/mla_products.cuh"
#include "attend/sm90_mla.cuh"
#include "kv/rows.cuh"

// Each PV warp has 8 rows of every tile.
struct RowProducer {
  static constexpr int WRITERS = 2 * WARPGROUP;
  Shared& shared;
  RowTiles<SIDE> tiles;
  const Cache& cache;
  unsigned use;
  int2 found;  // row `lane % 8` of the next tile to copy

  __device__ void prefetch(int) const {}

  __device__ void start(bool) {
    find(0);
    pdl_wait_and_launch_dependents();
#pragma unroll 1
    for (int tile = 0; tile < STAGES; ++tile) {
      if (tile == STAGES - 1) cluster_sync();  // the queries have left the pipeline
      copy(tile);
      if (tile) land<1>(tile - 1);
    }
  }

  __device__ void meanwhile(int tile) { land<0>(tile + STAGES - 1); }
  __device__ void refill(int tile) { copy(tile + STAGES); }

  __device__ static int own_first() { return (thread_index() - WARPGROUP) / 32 * 8; }
  __device__ Tile<SIDE, QK_DIM> own_rows(int tile) const {
    return {shared.tile(use + tile).at(own_first(), 0, 0)};
  }
  __device__ PagedRows paged() const { return {tiles.plan, cache, tiles.split}; }
  __device__ void find(int tile) { found = paged().find(tiles.key(tile) + own_first() + thread_index() % 8); }

  __device__ void copy(int tile) {
    if (tile < tiles.count) {
      const char *from = paged().row(cache.k, found), *scales = scales_of(paged(), found);
      find(tile + 1);
      shared.pipeline.producer_acquire(use + tile);
      // Rows that are read once are the first to leave L2, or they would push this kernel's code out of it.
      start_rows(own_rows(tile),
                 {from, 0, cache.k.data, l2_policy(!KvSplit::shares_picks(tiles.plan)), scales});
    }
    cp_async_commit();
  }

  // Waits for a tile, with the copies of LATER tiles behind it, and hands it to the QK warpgroup.
  template <int LATER>
  __device__ void land(int tile) {
    if (tile >= tiles.count) return;
    cp_async_wait<LATER>();
    finish_rows(own_rows(tile));
    shared.pipeline.producer_commit(use + tile);
  }
};

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
    attend(View<Stored, 4> q, Divisor heads_per_rank, Rows rows, Cache cache, Plan plan, Scoring scoring,
           const __grid_constant__ Results results) {
  attend_mla<RowProducer>({q, heads_per_rank}, rows, plan, scoring, results,
                          [&](Shared& shared, const KvSplit& split, unsigned use) {
                            return RowProducer{shared, {plan, split}, cache, use};
                          });
}
