// The loop of sm90_gqa.cuh, fed by TMA. It takes unquantised pages.
#include "attend/sm90_gqa.cuh"
#include "kv/tma.cuh"

#if FORMAT != PLAIN
#error "this kernel does not take this cache format"
#endif

// One warp streams the keys, and one the values.
struct TmaProducer {
  static constexpr int WARPS_PER_PIPELINE = 1, WRITERS = 1, REGISTERS = 56;
  static constexpr bool LEAVES_FENCE = false;
  const TmaMaps& maps;
  TmaTiles<TILE_KEYS> tiles;

  template <bool VALUES, class TileType>
  __device__ void stream(Pipeline<STAGES>& pipeline, const char* stages, unsigned use, bool is_first) const {
    const TensorMap& map = VALUES ? maps.v : maps.k;
    int2 box = tiles.locate(0), next = tiles.locate(1);
    if (is_first) {
      // The previous kernel may still be storing this step's tokens. L2 is coherent, so fetching into it is
      // safe where reading would not be.
      tiles.prefetch<TileType::PANELS>(map, box);
      tiles.prefetch<TileType::PANELS>(map, next);
      pdl_wait_and_launch_dependents();
    }
    for (int tile = 0; tile < tiles.count; ++tile, ++use) {
      const int2 after_next = tiles.locate(tile + 2);
      tiles.copy<TileType::PANELS>(stage_of<TileType>(stages, use), map, box, pipeline.producer_acquire(use));
      box = next, next = after_next;
    }
  }
};

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
    attend(View<Stored, 4> q, Divisor heads_per_rank, Rows rows, Cache cache, Plan plan, Scoring scoring,
           const __grid_constant__ Results results, const __grid_constant__ TmaMaps maps) {
  attend_gqa<TmaProducer>({q, heads_per_rank}, rows, plan, scoring, results, [&](const KvSplit& split) {
    return TmaProducer{maps, {plan, cache, split, maps.rows}};
  });
}
