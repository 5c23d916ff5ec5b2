// Paged split-KV attention on mma.sync (sm_80 and later), for work tiles of many rows: MLA, and GQA's chunks.
//
// Defines: QK_DIM and V_DIM (multiples of 8, or of 16 with FP8), VALUES_IN_KEYS, BIASED, FORMAT, SPARSE,
// WARPS, TEAM_WARPS (1, 2 or 4), TILE_KEYS (a power of two from 16 up to 16 * WARPS), STAGES.
//
// Every warp sees every key, so a quantised tile is widened once, in shared memory. A team of TEAM_WARPS
// warps holds 16 query rows, and divides their columns, since MLA's are too many for one warp's registers.
// Its warps add up their parts of the dot products, and each then works out the same softmax.
#include "attend/mma_products.cuh"
#include "kv/rows.cuh"

constexpr int THREADS = 32 * WARPS, TEAM_THREADS = 32 * TEAM_WARPS, WORK_ROWS = 16 * WARPS / TEAM_WARPS;
constexpr int COPIED_ROWS = TILE_KEYS > 8 * WARPS ? 16 : 8;  // of each tile, by a warp that copies any
using KeyTile = Tile<TILE_KEYS, QK_DIM>;
using ValueTile = Tile<TILE_KEYS, V_DIM>;
using QueryTile = Tile<WORK_ROWS, QK_DIM>;
using OutputTile = Tile<WORK_ROWS, V_DIM>;
using Dots = float[TILE_KEYS / 8][4];

// Before the first tile its start holds the queries, and after the last the output.
struct Shared {
  char stages[STAGES][KeyTile::BYTES + !VALUES_IN_KEYS * ValueTile::BYTES];
#if TEAM_WARPS > 1
  float4 dots[WARPS][TILE_KEYS / 8][32];
#endif

  __device__ KeyTile keys(int tile) const { return {shared_address(stages[tile % STAGES])}; }
  __device__ ValueTile values(int tile) const { return {keys(tile).base + !VALUES_IN_KEYS * KeyTile::BYTES}; }

  // Calls `visit(rows, first_lane)` for each 8 rows that this warp copies, with the first of the lanes that
  // look them up: lanes 0 to 15 have the keys, and lanes 16 to 31 the values.
  template <class Visit>
  __device__ void for_copied_rows(int tile, Visit visit) const {
    const int first = threadIdx.x / 32 * COPIED_ROWS;
    if (first >= TILE_KEYS) return;
#pragma unroll
    for (int i = 0; i < COPIED_ROWS; i += 8) {
      visit(KeyTile{keys(tile).at(first + i, 0, 0)}, i);
#if !VALUES_IN_KEYS
      visit(ValueTile{values(tile).at(first + i, 0, 0)}, 16 + i);
#endif
    }
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES && QueryTile::BYTES <= SHARED_BYTES &&
                  OutputTile::BYTES <= SHARED_BYTES,
              "as tilings.py reserves");

__device__ inline void sync_team() {
  TEAM_WARPS > 1 ? named_barrier_sync(1 + threadIdx.x / TEAM_THREADS, TEAM_THREADS) : __syncwarp();
}

// Every warp of a team adds the same pairs, and so gets the same bits.
__device__ inline void add_over_team(Shared& shared, Dots& dots) {
#if TEAM_WARPS > 1
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto add = [](float4 a, float4 b) { return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; };
  const auto own = [&](int n) -> float4& { return reinterpret_cast<float4&>(dots[n]); };
#pragma unroll
  for (int n = 0; n < TILE_KEYS / 8; ++n) shared.dots[warp][n][lane] = own(n);
  sync_team();
#pragma unroll
  for (int n = 0; n < TILE_KEYS / 8; ++n) {
    own(n) = add(own(n), shared.dots[warp ^ 1][n][lane]);
    if (TEAM_WARPS == 4)
      own(n) = add(own(n), add(shared.dots[warp ^ 2][n][lane], shared.dots[warp ^ 3][n][lane]));
  }
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS)
    attend(View<Stored, 4> q, Divisor heads_per_rank, Rows rows, Cache cache, Plan plan, Scoring of_layer,
           const __grid_constant__ Results results) {
  extern __shared__ __align__(128) char bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_row = warp / TEAM_WARPS * 16;
  const Queries queries{q, heads_per_rank};

  for_each_split(plan, rows, [&](const KvSplit& split, bool is_first) {
    const Scoring scoring = scoring_of(of_layer, split);
    const PagedRows paged{plan, cache, split};
    const RowTiles<TILE_KEYS> tiles{plan, split};
    const View<Stored, 4>& part = VALUES_IN_KEYS || lane < 16 ? cache.k : cache.v;
    const bool has_rows = first_row < split.rows;
    // Two warps share a tensor core. Out of step, one's products run under the other's copies and softmax.
    const bool copies_late = TEAM_WARPS == 1 && warp >= 4 && has_rows;
    const int copied_row = (warp * COPIED_ROWS + lane % COPIED_ROWS) % TILE_KEYS;
    const auto find = [&](int tile) { return paged.find(tiles.key(tile) + copied_row); };
    const auto start_tile = [&](int tile, int2 found) {
      if (tile < tiles.count) {
        const char *from = paged.row(part, found), *scales = scales_of(paged, found);
        const unsigned long long policy = l2_policy(split.reads_keys_alone(plan));
        shared.for_copied_rows(
            tile, [&](auto own, int first) { start_rows(own, {from, first, q.data, policy, scales}); });
      }
      cp_async_commit();
    };

    int2 pages[STAGES];
#pragma unroll
    for (int tile = 0; tile < STAGES; ++tile) pages[tile] = find(tile);
    const char* query =
        first_row + lane % 16 < split.rows ? queries.row(plan, split, first_row + lane % 16) : nullptr;
    if (is_first) pdl_wait_and_launch_dependents();

    ElemProducts<TEAM_WARPS> products;
    const QueryTile query_tile{shared_address(bytes)};
    __syncthreads();  // the last split's output has left
    if (warp % TEAM_WARPS == 0) query_tile.fill(first_row, query, 0, q.data);
    cp_async_commit();
    FragmentRows mine(plan, scoring, split, first_row);
    cp_async_wait<0>();
    __syncthreads();
    products.load_queries(query_tile, first_row);
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < STAGES - 1; ++tile) start_tile(tile, pages[tile]);

    int2 page = pages[STAGES - 1];
    for (int tile = 0; tile < tiles.count; ++tile) {
      cp_async_wait<STAGES - 2>();
      shared.for_copied_rows(tile, [](auto own, int) { finish_rows(own); });
      __syncthreads();  // this tile is there, and the last one is done with
      const auto start_next = [&] { start_tile(tile + STAGES - 1, page), page = find(tile + STAGES); };
      if (!copies_late) start_next();
      if (!has_rows) continue;

      alignas(16) Dots dots = {};
      unsigned weights[TILE_KEYS / 16][4];
      products.qk(shared.keys(tile), 0, dots);
      if (copies_late) start_next();
      add_over_team(shared, dots);
      mine.weigh(dots, tiles.key(tile), plan, scoring, [&](float2 factor) { rescale(products.out, factor); });
      pack_weights(dots, weights);
#pragma unroll
      for (int n = 0; n < TILE_KEYS / 16; ++n) products.pv(shared.values(tile), 16 * n, weights[n]);
    }

    const OutputTile staged{shared_address(bytes)};
    const float2 normaliser = normalisers(mine, scoring);
    if (warp % TEAM_WARPS == 0) write_stats(mine, first_row, plan, scoring, split, results);
    __syncthreads();  // the last tile is done with
    if (has_rows) stage_output(products, normaliser, staged, first_row);
    sync_team();
    write_staged_rows<TEAM_THREADS, 16>(staged, first_row, threadIdx.x % TEAM_THREADS,
                                        {results, plan, split});
  });
  pdl_wait();
}
