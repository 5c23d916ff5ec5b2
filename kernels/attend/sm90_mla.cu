// The loop of sm90_mla.cuh, fed by TMA, for dense attention.
//
// Defines: FORMAT (PLAIN or FP8); FP8_PRODUCTS, 1 if the queries are e4m3 too.
#if FORMAT != PLAIN && FORMAT != FP8
#error "this kernel does not take this cache format"
#elif FP8_PRODUCTS
#include "attend/mla_fp8_products.cuh"
#else
#include "attend/mla_products.cuh"
#endif

#include "attend/sm90_mla.cuh"
#include "kv/rows.cuh"
#include "kv/tma.cuh"

// The PV warps divide each tile's panels, since how soon a free stage is refilled bounds the loop. Fetching
// further ahead, into L2, only slows the copies.
struct TmaProducer {
  static constexpr int PV_WARPS = 2 * WARPGROUP / 32;
  // Bytes that the products cannot take land where kv/rows.cuh wants them, and each PV warp widens 8 rows.
  static constexpr bool WIDENS = FORMAT == FP8 && !FP8_PRODUCTS;
  static constexpr int WRITERS = WIDENS ? 2 * WARPGROUP : 1, FIRST_PANEL = WIDENS ? PANELS / 2 : 0;
  // With stages to spare, the one refilled is the last tile's, so that nobody is waited for.
  static constexpr int AHEAD = STAGES - (STAGES > 3);
  Shared& shared;
  TmaTiles<SIDE> tiles;
  const TensorMap& map;
  unsigned use;
  int warp;  // among the PV warpgroups'
  int2 box;

  __device__ void prefetch(int tile) const {
    if (tile < AHEAD - 1) tiles.prefetch<PANELS - FIRST_PANEL>(map, tiles.locate(tile));
  }

  // Here warp i has all of tile i: any quicker, and the keys would hold up the queries. As in sm90_gqa.cu,
  // only L2 may be touched before the previous kernel has ended.
  __device__ void start(bool is_first) {
    warp = warp_index() - WARPGROUP / 32;
    box = tiles.locate(warp);
    if (is_first && warp < AHEAD - 1) tiles.prefetch<PANELS - FIRST_PANEL>(map, box);
    pdl_wait_and_launch_dependents();
    if (warp == 0) feed<1>(warp);
    cluster_sync();  // the queries have left the pipeline
    if (warp > 0 && warp < AHEAD) feed<1>(warp);
#pragma unroll 1
    for (int tile = 0; WIDENS && tile < STAGES - 1; ++tile) widen(tile);
  }

  __device__ void meanwhile(int tile) {
    box = tiles.locate(tile + AHEAD);
    if (WIDENS) widen(tile + STAGES - 1);
  }

  __device__ void refill(int tile) { feed<PV_WARPS>(tile + AHEAD); }

  template <int WARPS>
  __device__ void feed(int tile) {
    if (tile >= tiles.count) return;
    Mbarrier& full = shared.pipeline.producer_acquire(use + tile);
    Mbarrier& landed = WIDENS ? shared.landed[(use + tile) % STAGES] : full;
    const KeyTile to{shared.tile(use + tile).base + FIRST_PANEL * Panel::BYTES};
    tiles.copy<PANELS - FIRST_PANEL, WARPS>(to, map, box, landed, WARPS > 1 ? warp : 0);
  }

  __device__ void widen(int tile) {
    if (tile >= tiles.count) return;
    shared.landed[(use + tile) % STAGES].wait((use + tile) / STAGES);
    finish_rows(Tile<SIDE, QK_DIM>{shared.tile(use + tile).at(8 * warp, 0, 0)});
    shared.pipeline.producer_commit(use + tile);
  }
};

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
    attend(View<Stored, 4> q, Divisor heads_per_rank, Rows rows, Cache cache, Plan plan, Scoring scoring,
           const __grid_constant__ Results results, const __grid_constant__ TmaMaps maps) {
  attend_mla<TmaProducer>({q, heads_per_rank}, rows, plan, scoring, results,
                          [&](Shared& shared, const KvSplit& split, unsigned use) {
                            return TmaProducer{shared, {plan, cache, split, maps.rows}, maps.k, use};
                          });
}
