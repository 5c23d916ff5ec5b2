// Paged split-KV attention on tensor cores (mma.sync, sm_80 and later), for 16-bit types. It is made for
// GQA's decode steps, which are bound by reading.
//
// Defines: QK_DIM and V_DIM (multiples of 8), BIASED, FORMAT (PLAIN or FP8), SPARSE, WARPS, STAGES.
//
// A block streams tiles of 16 * WARPS keys through shared memory, each once for all the rows of its work
// tile. A warp holds 16 rows. When a work tile has too few rows for all warps, the warps divide each tile's
// keys instead, each with a softmax of its own, and merge at the end of the split.
#include "kv/paged.cuh"

#if FORMAT == PLAIN
#include "attend/mma_products.cuh"
using Products = ElemProducts<1>;
#elif FORMAT == FP8
#include "attend/mma_fp8_products.cuh"
using Products = Fp8Products;
#else
#error "this kernel does not take this cache format"
#endif

constexpr int THREADS = 32 * WARPS;
constexpr int TILE_KEYS = 16 * WARPS;
using KeyTile = Tile<TILE_KEYS, QK_DIM / Products::PACKED>;
using ValueTile = Tile<TILE_KEYS, V_DIM / Products::PACKED>;
using QueryTile = Tile<TILE_KEYS, QK_DIM>;
using OutputTile = Tile<TILE_KEYS, V_DIM>;

struct Stage {
  KeyTile k;
  ValueTile v;
  static constexpr int BYTES = SHARED_BYTES / STAGES;
  static_assert(BYTES >= KeyTile::BYTES + ValueTile::BYTES && BYTES >= QueryTile::BYTES,
                "as tilings.py reserves");

  __device__ Stage(const char* shared, int index)
      : k{shared_address(shared) + index * BYTES}, v{k.base + k.BYTES} {}
};

// What the warps leave for each other at the end of a split, in the place of the stages: a panel with the
// statistics, then the output. All panels are equally tall, so a warp writes only to rows that it copied to.
struct Handover {
  char* shared;
  static_assert(OutputTile::PANEL_BYTES + OutputTile::BYTES <= SHARED_BYTES, "as tilings.py reserves");

  __device__ OutputTile out() const { return {shared_address(shared) + OutputTile::PANEL_BYTES}; }
  __device__ Stats& stats(int row) const {
    return *reinterpret_cast<Stats*>(shared + 128 * row + row % 16 * sizeof(Stats));
  }
};

// A warp's 16 rows.
struct WarpRows : FragmentRows<Products::Operand> {
  Products products;

  // Attends to the 16 * N keys from row `at` of the stage on. The first of them is local key `key`.
  template <int N>
  __device__ void attend(const Stage& stage, int at, int key, const Plan& plan, const Scoring& scoring) {
    float scores[2 * N][4] = {};
    unsigned weights[N][4];
    products.qk(stage.k, at, scores);
    weigh(scores, key, plan, scoring, [&](float2 factor) { rescale(products.out, factor); });
    pack_weights<Products::Operand>(scores, weights);
#pragma unroll
    for (int n = 0; n < N; ++n) products.pv(stage.v, at + 16 * n, weights[n]);
  }

  __device__ void hand_over(const Handover& to, const Scoring& scoring) {
    const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * 16;
    stage_output(products, normalisers(*this, scoring), to.out(), first);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (lane % 4 == 0) to.stats(first + 8 * half + lane / 4) = stats(half, scoring);
  }
};

// Merges the warps that held the same rows, which lie `apart` rows apart, and writes the split's result.
__device__ void write_results(const Handover& from, int apart, const Plan& plan, const KvSplit& split,
                              const Results& results) {
  for (int i = threadIdx.x; i < split.rows * (V_DIM / VEC); i += THREADS) {
    const int row = i / (V_DIM / VEC), vector = i % (V_DIM / VEC);
    Merger merger;
    in_batches<WARPS>(TILE_KEYS >> __ffs(apart) - 1, [&](auto batch) {
      State states[decltype(batch)::size];
#pragma unroll
      for (int j = 0; j < decltype(batch)::size; ++j) {
        const int first = j * apart % TILE_KEYS;
        states[j] = {load_shared(from.out().at(first, row, vector)),
                     j * apart < TILE_KEYS ? from.stats(first + row) : Stats{}};
      }
      merger.add(states);
    });
    const State state = merger.result();
    reinterpret_cast<uint4*>(results.out_row(plan, split, row))[vector] = state.out;
    if (vector == 0) results.stats_of(plan, split, row) = state.stats;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    attend(View<Stored, 4> q, int heads_per_rank, Rows rows, Cache cache, Plan plan, Scoring of_layer,
           Elem* out, Stats* stats, Elem* extra_out, Stats* extra_stats) {
  extern __shared__ __align__(128) char shared[];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Queries queries{q, heads_per_rank};
  const Results results{out, stats, extra_out, extra_stats, V_DIM};

  for_each_split(plan, rows, [&](const KvSplit& split, bool is_first) {
    const Scoring scoring = scoring_of(of_layer, split);
    // Lanes 0 to 15 look up the K rows that the warp copies, lanes 16 to 31 the V rows.
    const PagedRows paged{plan, cache, split};
    const View<Stored, 4> part = lane < 16 ? cache.k : cache.v;
    const int tile_row = 16 * warp + lane % 16;
    const auto key_in = [&](int tile) { return split.begin + tile * TILE_KEYS + tile_row; };
    const int tiles = ceil_div(split.end - split.begin, TILE_KEYS);
    const unsigned long long policy = l2_policy(split.reads_keys_alone(plan));
    const auto start_tile = [&](int tile, int2 found) {
      if (tile < tiles) {
        const Stage stage(shared, tile % STAGES);
        const char* row = paged.row(part, found);
        stage.k.fill(16 * warp, row, 0, q.data, policy);
        stage.v.fill(16 * warp, row, 16, q.data, policy);
      }
      cp_async_commit();
    };

    int2 pages[STAGES];
#pragma unroll
    for (int tile = 0; tile < STAGES; ++tile) pages[tile] = paged.find(key_in(tile));

    int row_warps = 1;
    while (16 * row_warps < split.rows) row_warps *= 2;
    const int first_row = warp % row_warps * 16, first_key = warp / row_warps * row_warps * 16;
    const char* query = tile_row < split.rows ? queries.row(plan, split, tile_row) : nullptr;
    WarpRows mine{{plan, scoring, split, first_row}};

    if (is_first) {
      // The previous kernel may still be storing this step's tokens. L2 is coherent, so fetching into it
      // is safe where reading would not be.
#pragma unroll
      for (int tile = 0; tile < STAGES; ++tile)
        prefetch_row(paged.row(part, pages[tile]), (lane < 16 ? QK_DIM : V_DIM) / Products::PACKED);
      pdl_wait_and_launch_dependents();
    } else {
      __syncthreads();  // the handover has been read
    }

    // The queries pass through the stage that is filled last.
    const QueryTile query_tile{Stage(shared, STAGES - 1).k.base};
    if (warp < row_warps) query_tile.fill(16 * warp, query, 0, q.data);
#pragma unroll
    for (int tile = 0; tile < STAGES - 1; ++tile) start_tile(tile, pages[tile]);
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    mine.products.load_queries(query_tile, first_row);

    int2 page = pages[STAGES - 1];
    for (int tile = 0; tile < tiles; ++tile) {
      cp_async_wait<STAGES - 2>();
      // With 16 rows or fewer a warp reads only what it copied, so the warps need not keep in step.
      if (row_warps > 1 || tile == 0) __syncthreads();
      __syncwarp();
      start_tile(tile + STAGES - 1, page);
      page = paged.find(key_in(tile + STAGES));

      const Stage stage(shared, tile % STAGES);
      const int tile_key = split.begin + tile * TILE_KEYS;
      const int stop = first_row < split.rows ? min(first_key + 16 * row_warps, split.end - tile_key) : 0;
      if (row_warps == 1) {
        if (first_key < stop) mine.attend<1>(stage, first_key, tile_key + first_key, plan, scoring);
      } else {
#pragma unroll 1
        for (int at = first_key; at < stop; at += 32) mine.attend<2>(stage, at, tile_key + at, plan, scoring);
      }
    }

    if (row_warps > 1 || tiles == 0) __syncthreads();
    __syncwarp();
    mine.hand_over({shared}, scoring);
    __syncthreads();
    write_results({shared}, 16 * row_warps, plan, split, results);
  });
  pdl_wait();
}
