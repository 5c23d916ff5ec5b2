// The loop of sm90_gqa.cuh, fed row by row. It takes any page size, and 8-bit caches.
//
// Defines: FORMAT (PLAIN or FP8). With FP8, QK_DIM and V_DIM are multiples of 16.
#include "attend/sm90_gqa.cuh"
#include "kv/rows.cuh"

#if FORMAT != PLAIN && FORMAT != FP8
#error "this kernel does not take this cache format"
#endif

// A warp's half of the rows of every tile of keys, or of values, counted through the whole split.
template <int DIM>
struct OwnRows {
  static constexpr int PER_TILE = TILE_KEYS / 2;
  PagedRows paged;
  const View<Stored, 4>& part;
  Pipeline<STAGES>& pipeline;
  const char* stages;
  unsigned use;
  int first = warp_index() % 2 * PER_TILE;

  // Lane i looks up row `at + i`.
  __device__ int2 find(unsigned at) const {
    return paged.find(paged.split.begin + at / PER_TILE * TILE_KEYS + first + at % PER_TILE +
                      threadIdx.x % 32);
  }

  __device__ Tile<TILE_KEYS, DIM> from(unsigned at) const {
    return {stage_of<Tile<TILE_KEYS, DIM>>(stages, use + at / PER_TILE).at(first + at % PER_TILE, 0, 0)};
  }

#if FORMAT == PLAIN
  __device__ void stream(int tiles, bool is_first) const {
    const unsigned long long policy = l2_policy(paged.split.reads_keys_alone(paged.plan));
    int2 found[PER_TILE / 32];
#pragma unroll
    for (int i = 0; i < PER_TILE / 32; ++i) found[i] = find(32 * i);
    if (is_first) pdl_wait_and_launch_dependents();
    for (int tile = 0; tile < tiles; ++tile) {
      pipeline.producer_acquire(use + tile);
#pragma unroll
      for (int i = 0; i < PER_TILE / 32; ++i) {
        const unsigned at = tile * PER_TILE + 32 * i;
        const char* row = paged.row(part, found[i]);
        found[i] = find(at + PER_TILE);
#pragma unroll
        for (int lane = 0; lane < 32; lane += 8) start_rows(from(at + lane), {row, lane, part.data, policy});
      }
      pipeline.producer_commit_copies(use + tile);
    }
    cp_async_commit();
    cp_async_wait<0>();  // the warp may be about to exit
  }
#else
  // A batch of rows is widened while the next is on its way into the same registers.
  __device__ void stream(int tiles, bool is_first) const {
    constexpr int BATCH = DIM > 128 ? 16 : 32;
    const OwnBlock mine;
    HeldRows<DIM> held[BATCH / 8];
    int2 found = find(0);
    if (is_first) pdl_wait_and_launch_dependents();
#pragma unroll
    for (int i = 0; i < BATCH / 8; ++i) held[i].start(mine, paged.row(part, found), 8 * i);
    found = find(BATCH);
#pragma unroll 1
    for (unsigned at = 0; at < tiles * PER_TILE; at += BATCH) {
      const char* row = paged.row(part, found);
      found = find(at + 2 * BATCH);
      if (at % PER_TILE == 0) pipeline.producer_acquire(use + at / PER_TILE);
#pragma unroll
      for (int i = 0; i < BATCH / 8; ++i) {
        held[i].finish(mine, Tile<TILE_KEYS, DIM>{from(at).at(8 * i, 0, 0)});
        held[i].start(mine, row, 8 * i);
      }
      if ((at + BATCH) % PER_TILE == 0) pipeline.producer_commit(use + at / PER_TILE);
    }
  }
#endif
};

// Two warps stream the keys and two the values.
struct RowProducer {
  static constexpr int WARPS_PER_PIPELINE = 2, WRITERS = 32 * WARPS_PER_PIPELINE, REGISTERS = 88;
  static constexpr bool LEAVES_FENCE = FORMAT == PLAIN;
  const Cache& cache;
  RowTiles<TILE_KEYS> tiles;

  template <bool VALUES, class>
  __device__ void stream(Pipeline<STAGES>& pipeline, const char* stages, unsigned use, bool is_first) const {
    const PagedRows paged{tiles.plan, cache, tiles.split};
    const OwnRows<VALUES ? V_DIM : QK_DIM> own{paged, VALUES ? cache.v : cache.k, pipeline, stages, use};
    own.stream(tiles.count, is_first);
  }
};

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
    attend(View<Stored, 4> q, Divisor heads_per_rank, Rows rows, Cache cache, Plan plan, Scoring scoring,
           const __grid_constant__ Results results) {
  attend_gqa<RowProducer>({q, heads_per_rank}, rows, plan, scoring, results,
                          [&](const KvSplit& split) { return RowProducer{cache, {plan, split}}; });
}
