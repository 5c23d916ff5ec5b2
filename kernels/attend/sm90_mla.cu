// The loop of sm90_mla.cuh, fed by TMA. It takes dense attention on unquantised pages.
#include "attend/sm90_mla.cuh"
#include "kv/tma.cuh"

#if FORMAT != PLAIN
#error "this kernel does not take this cache format"
#endif

// One warp refills each stage. Fetching further ahead, into L2, only slows the copies.
struct TmaProducer {
  static constexpr int PRODUCER_WARPS = 1;
  Shared& shared;
  TmaTiles<SIDE> tiles;
  const TensorMap& map;
  unsigned use;
  int warp;  // among the PV warpgroups'
  int2 box;

  // Warp i starts on tile i. As in sm90_gqa.cu, only L2 may be touched before the previous kernel has ended.
  __device__ void start(bool is_first) {
    warp = warp_index() - WARPGROUP / 32;
    box = tiles.locate(warp);
    if (is_first && warp < 2) tiles.prefetch<PANELS>(map, box);
    pdl_wait_and_launch_dependents();
    if (warp == 0) feed(warp);
    cluster_sync();  // the queries have left the pipeline
    if (warp > 0 && warp < STAGES) feed(warp);
  }

  __device__ void look_ahead(int tile) { box = warp == 0 ? tiles.locate(tile + STAGES) : int2{0, -1}; }
  __device__ void meanwhile(int) {}

  __device__ void refill(int tile) {
    if (warp == 0) feed(tile + STAGES);
  }

  // Acquiring a stage for no tile keeps this CTA here until the cluster's other CTA has sent its last signal.
  __device__ void feed(int tile) {
    Mbarrier& landed = shared.pipeline.producer_acquire(use + tile);
    if (tile < tiles.count) tiles.copy<PANELS>(shared.tile(use + tile), map, box, landed);
  }
};

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
    attend(View<Elem, 4> q, int heads_per_rank, Rows rows, Cache cache, Plan plan, Scoring scoring, Elem* out,
           Stats* stats, Elem* extra_out, Stats* extra_stats, const __grid_constant__ TmaMaps maps) {
  attend_mla<TmaProducer>({q, heads_per_rank}, rows, plan, scoring,
                          {out, stats, extra_out, extra_stats, V_DIM},
                          [&](Shared& shared, const KvSplit& split, unsigned use) {
                            return TmaProducer{shared, {plan, cache, split, maps.rows}, maps.k, use};
                          });
}
