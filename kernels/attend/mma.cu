// Paged split-KV attention on tensor cores (mma.sync, sm_80 and later), for 16-bit types. It is made for
// GQA's decode steps, which are bound by reading.
//
// Defines: QK_DIM and V_DIM (multiples of 8), BIASED, FORMAT (PLAIN or FP8), SPARSE, WARPS, STAGES.
//
// A block streams tiles of 16 * WARPS keys through shared memory, each once for all the rows of its work
// tile. A warp holds 16 rows. When a work tile has too few rows for all warps, the warps divide each tile's
// keys instead, each with a softmax of its own, and merge at the end of the split.
//
// With many work tiles of up to 16 rows, two blocks of half the warps share an SM. One then reads on while
// the other starts or ends a split.
//
// The pipeline does not drain between splits. A split's queries take a stage as a tile does, so the next
// split is on its way while this one ends:
//
//   stages in turn   | queries | tile 0 | tile 1 | queries | tile 0 | queries | tile 0 | ...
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

// It holds a tile, or queries, or what the warps leave for each other at the end of a split. All panels are
// equally tall, so a warp's 16 rows are the same bytes in each of these.
struct Stage {
  static constexpr int BYTES = SHARED_BYTES / STAGES;
  static_assert(BYTES >= KeyTile::BYTES + ValueTile::BYTES && BYTES >= QueryTile::BYTES &&
                    BYTES >= OutputTile::BYTES,
                "as tilings.py reserves");
  int index = 0;

  __device__ unsigned base() const {
    extern __shared__ __align__(128) char shared[];
    return shared_address(shared) + index * BYTES;
  }
  __device__ KeyTile k() const { return {base()}; }
  __device__ ValueTile v() const { return {base() + KeyTile::BYTES}; }
  __device__ QueryTile queries() const { return {base()}; }
  __device__ OutputTile out() const { return {base()}; }
  __device__ void advance() { index = index + 1 < STAGES ? index + 1 : 0; }
};

__device__ inline int tiles_of(const KvSplit& split) { return ceil_div(split.end - split.begin, TILE_KEYS); }

// Fills the stages, ahead of the loop. Each warp copies 16 rows: its lanes 0 to 15 look up those of K, and
// lanes 16 to 31 those of V.
struct Producer {
  static constexpr int QUERIES = -1;  // as a tile's number
  const CtaSplits& splits;
  const Queries& queries;
  const Cache& cache;
  int index = splits.range.from.x, tile;  // what comes next,
  Stage stage;                            // and where it goes
  KvSplit split;
  const char* query;  // this lane's row of the split's queries
  int2 found;         // and of the next tile

  // Each call is one group of cp.async.
  __device__ void fill_next() {
    if (index < splits.stop) {
      // The loop reads up to 32 rows at a time, so a pair of warps fills its rows if either has a key.
      if (tile == QUERIES) {
        if (first_row() < split.rows) stage.queries().fill(first_row(), query, 0, cache.k.data);
      } else if (split.begin + tile * TILE_KEYS + first_row() / 32 * 32 < split.end) {
        const unsigned long long policy = l2_policy(split.reads_keys_alone(splits.plan));
        const char* row = own_kv_row();
        stage.k().fill(first_row(), row, 0, cache.k.data, policy);
        stage.v().fill(first_row(), row, 16, cache.k.data, policy);
        found = find(tile + 1);
      }
      if (++tile >= tiles_of(split) && ++index < splits.stop)
        enter(splits.cut(splits.work_tile(index), index));
    }
    cp_async_commit();
    stage.advance();
  }

  __device__ void enter(const KvSplit& next) {
    split = next, tile = QUERIES, found = find(0);
    query = own_row() < split.rows ? queries.row(splits.plan, split, own_row()) : nullptr;
    prefetch_to_l1(&query_of(splits.plan, split.query));
    if (index + 1 < splits.stop) prefetch_to_l1(&splits.work_tile(index + 1));
  }

  // The previous kernel may still be storing this step's tokens. L2 is coherent, so fetching into it is safe
  // where reading would not be.
  __device__ void prefetch_first_tile() const {
    prefetch_row(own_kv_row(), (has_k_row() ? QK_DIM : V_DIM) / Products::PACKED);
  }

  __device__ static bool has_k_row() { return threadIdx.x % 32 < 16; }
  __device__ const char* own_kv_row() const {
    const View<Stored, 4> part = has_k_row() ? cache.k : cache.v;
    return paged().row(part, found);
  }
  __device__ static int first_row() { return threadIdx.x / 32 * 16; }
  __device__ static int own_row() { return first_row() + threadIdx.x % 16; }
  __device__ PagedRows paged() const { return {splits.plan, cache, split}; }
  __device__ int2 find(int tile) const { return paged().find(split.begin + tile * TILE_KEYS + own_row()); }
};

// What the warps leave for each other at the end of a split. The output takes the split's last stage.
struct Handover {
  OutputTile out;
  Stats* stats;
};

// A warp's 16 rows.
struct WarpRows : FragmentRows<Products::Operand> {
  Products products;

  // Attends to the 16 * N keys from row `at` of the stage on. The first of them is local key `key`.
  template <int N>
  __device__ void attend(const Stage& stage, int at, int key, const Plan& plan, const Scoring& scoring) {
    float scores[2 * N][4] = {};
    unsigned weights[N][4];
    products.qk(stage.k(), at, scores);
    weigh(scores, key, plan, scoring, [&](float2 factor) { rescale(products.out, factor); });
    pack_weights<Products::Operand>(scores, weights);
#pragma unroll
    for (int n = 0; n < N; ++n) products.pv(stage.v(), at + 16 * n, weights[n]);
  }

  __device__ void hand_over(const Handover& to, int rows, const Scoring& scoring) {
    const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * 16;
    stage_output(products, normalisers(*this, scoring), to.out, first, rows);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (lane % 4 == 0) to.stats[first + 8 * half + lane / 4] = stats(half, scoring);
  }
};

// Merges the `count` warps that held the same rows, which lie `apart` rows apart, and writes the result.
__device__ void write_results(const Handover& from, int count, int apart, const SplitResults& results) {
  for (int i = threadIdx.x; i < results.split.rows * (V_DIM / VEC); i += THREADS) {
    const int row = i / (V_DIM / VEC), vector = i % (V_DIM / VEC);
    const unsigned own = from.out.at(0, row, vector);
    const auto state_of = [&](int warp) {
      return State{load_shared(own + 128 * warp * apart), from.stats[row + warp * apart]};
    };
    uint4* to = results.out(row, vector);
    State state = state_of(0);
    if (count > 1) {
      Merger merger;
      in_batches<WARPS>(count, [&](auto batch) {
        State states[decltype(batch)::size] = {state};
#pragma unroll
        for (int j = 1; j < decltype(batch)::size; ++j)
          if (j < count) states[j] = state_of(j);
        merger.add(states);
      });
      state = merger.result();
    }
    store_result(to, count > 1 ? state.out : state.settled());
    if (vector == 0) results.stats(row) = state.stats;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    attend(View<Stored, 4> q, Divisor heads_per_rank, Rows rows, Cache cache, Plan plan, Scoring of_layer,
           const __grid_constant__ Results results) {
  __shared__ float2 handed_stats[TILE_KEYS];
  const int warp = threadIdx.x / 32;
  const Queries queries{q, heads_per_rank};
  const CtaSplits splits(plan, rows);
  Producer producer{splits, queries, cache};
  Stage stage;

  splits.for_each([&](const KvSplit& split, bool is_first) {
    const Scoring scoring = scoring_of(of_layer, split);
    const int tiles = tiles_of(split);
    const int log2_row_warps = 32 - __clz((split.rows - 1) >> 4), row_warps = 1 << log2_row_warps;
    const int first_row = (warp & row_warps - 1) * 16, first_key = 16 * warp - first_row;
    // These are the first tile's keys. An empty split counts as one, so that a warp hands over its zeros.
    const int keys = min(max(split.end - split.begin, 1), TILE_KEYS);
    const bool has_work = first_row < split.rows && first_key < keys;
    WarpRows mine{{plan, scoring, split, first_row}};

    if (is_first) {
      producer.enter(split);
      producer.prefetch_first_tile();
      pdl_wait_and_launch_dependents();
    } else {
      __syncthreads();  // the handover has been read
    }
#pragma unroll 1
    for (int free_stages = is_first ? STAGES : 1; free_stages; --free_stages) producer.fill_next();
    if (is_first) prefetch(results.outbox, plan);
    cp_async_wait<STAGES - 1>();
    __syncthreads();
    if (has_work) mine.products.load_queries(stage.queries(), first_row);

    for (int tile = 0; tile < tiles; ++tile) {
      cp_async_wait<STAGES - 2>();
      // With 16 rows or fewer a warp reads only what it copied, so the warps need not keep in step.
      if (row_warps > 1 || tile == 0) __syncthreads();
      __syncwarp();
      producer.fill_next();
      stage.advance();

      const int tile_key = split.begin + tile * TILE_KEYS;
      const int stop = has_work ? min(first_key + 16 * row_warps, split.end - tile_key) : 0;
      if (row_warps == 1) {
        if (first_key < stop) mine.attend<1>(stage, first_key, tile_key + first_key, plan, scoring);
      } else {
#pragma unroll 1
        for (int at = first_key; at < stop; at += 32) mine.attend<2>(stage, at, tile_key + at, plan, scoring);
      }
    }

    if (row_warps > 1 || tiles <= 0) __syncthreads();
    __syncwarp();
    const Handover handover{stage.out(), reinterpret_cast<Stats*>(handed_stats)};
    if (has_work) mine.hand_over(handover, split.rows - first_row, scoring);
    __syncthreads();
    write_results(handover, (keys - 1 >> 4 + log2_row_warps) + 1, 16 * row_warps, {results, plan, split});
    stage.advance();
  });
  pdl_wait();
}
