// Absorbed MLA on Hopper's wgmma, for unquantised latents of other sizes than 512.
// The values are the first V_DIM columns of the keys.
//
// Defines: QK_DIM (a multiple of 8), V_DIM (a multiple of 128), BIASED, SPARSE.
//
// A block has 64 query rows, two buffers of 64 keys and two warpgroups, each of which holds half of the
// output's columns. The first also computes the scores; the second meanwhile fetches the next keys.
#include "attend/output.cuh"
#include "common/wgmma.cuh"
#include "kv/paged.cuh"
#include "kv/tile.cuh"

#if FORMAT != PLAIN
#error "this kernel does not take this cache format"
#endif

constexpr int SIDE = 64;                 // query rows, and keys in a tile
constexpr int OWN_PANELS = V_DIM / 128;  // of output columns, for each warpgroup
using RowTile = Tile<SIDE, QK_DIM>;

struct Shared {
  char q[RowTile::BYTES];
  char keys[2][RowTile::BYTES];
  // From each thread of the first warpgroup to the same thread of the second.
  uint4 weights[SIDE / 16][WARPGROUP];
  float2 factors[WARPGROUP];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "as tilings.py reserves");

using Output = float[8 * OWN_PANELS][4];

// The first warpgroup's part of a tile: the weights, for both warpgroups.
__device__ void score_tile(Shared& shared, const RowTile& keys, int key, FragmentRows<>& mine,
                           const Plan& plan, const Scoring& scoring) {
  const Operand q = Operand::of(RowTile{shared_address(shared.q)}), k = Operand::of(keys);
  float dots[SIDE / 8][4] = {};
  wgmma_start(dots, [&] {
#pragma unroll
    for (int step = 0; step < ceil_div(QK_DIM, 16); ++step)
      wgmma_rows_by_rows<true>(dots, q.columns(step), k.columns(step));
  });
  wgmma_finish(dots);
  shared.factors[threadIdx.x] = mine.weigh(dots, key, plan, scoring);
  unsigned weights[SIDE / 16][4];
  pack_weights(dots, weights);
#pragma unroll
  for (int n = 0; n < SIDE / 16; ++n)
    shared.weights[n][threadIdx.x] = {weights[n][0], weights[n][1], weights[n][2], weights[n][3]};
}

__device__ void add_values(const Shared& shared, const RowTile& keys, int group, Output& out) {
  unsigned weights[SIDE / 16][4];
#pragma unroll
  for (int n = 0; n < SIDE / 16; ++n) {
    const uint4 v = shared.weights[n][threadIdx.x % WARPGROUP];
    weights[n][0] = v.x, weights[n][1] = v.y, weights[n][2] = v.z, weights[n][3] = v.w;
  }
  rescale(out, shared.factors[threadIdx.x % WARPGROUP]);
  const Operand own = Operand::of(keys).columns(group * OWN_PANELS * 4);
  wgmma_start(out, [&] {
#pragma unroll
    for (int n = 0; n < SIDE / 16; ++n) wgmma_registers_by_panels<OWN_PANELS>(out, weights[n], own.rows(n));
  });
  wgmma_finish(out);
}

extern "C" __global__ void __launch_bounds__(2 * WARPGROUP)
    attend(View<Stored, 4> q, Divisor heads_per_rank, Rows rows, Cache cache, Plan plan, Scoring scoring,
           const __grid_constant__ Results results) {
  extern __shared__ __align__(1024) char bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  const int group = warpgroup_index();
  const int lane = threadIdx.x % 32, first_row = threadIdx.x % WARPGROUP / 32 * 16,
            own_row = first_row + lane % 16;
  const Queries queries{q, heads_per_rank};

  for_each_split(plan, rows, [&](const KvSplit& split, bool is_first) {
    // In the second warpgroup, lanes 0 to 15 look up the tile to copy and lanes 16 to 31 the one after,
    // which is fetched into L2: two buffers alone would keep too little in flight.
    const PagedRows paged{plan, cache, split};
    const auto key_in = [&](int tile) { return split.begin + (tile + lane / 16) * SIDE + own_row; };
    const auto buffer = [&](int tile) { return RowTile{shared_address(shared.keys[tile % 2])}; };
    const int tiles = ceil_div(split.end - split.begin, SIDE);
    int2 found = paged.find(key_in(0));
    const auto start_tile = [&](int tile) {
      const char* row = paged.row(cache.k, found);
      found = paged.find(key_in(tile + 1));
      if (tile < tiles) buffer(tile).fill(first_row, row, 0, q.data);
      if (lane >= 16) prefetch_row(row, QK_DIM);
    };

    FragmentRows mine(plan, scoring, split, first_row);
    if (is_first) {
      // As in mma.cu: only L2 may be touched before the previous kernel has stored this step's tokens.
      if (group == 1) prefetch_row(paged.row(cache.k, found), QK_DIM);
      pdl_wait_and_launch_dependents();
    }
    if (group == 0) {
      const char* query = own_row < split.rows ? queries.row(plan, split, own_row) : nullptr;
      RowTile{shared_address(shared.q)}.fill(first_row, query, 0, q.data);
    } else {
      start_tile(0);
    }

    Output total = {};
    for (int tile = 0;; ++tile) {
      cp_async_commit();
      cp_async_wait<0>();
      fence_proxy_async();
      __syncthreads();  // this tile has landed, and the last one is done with
      if (tile == tiles) break;
      if (group == 0) {
        score_tile(shared, buffer(tile), split.begin + tile * SIDE, mine, plan, scoring);
      } else {
        start_tile(tile + 1);
      }
      __syncthreads();
      add_values(shared, buffer(tile), group, total);
    }

    if (group == 0) {
      shared.factors[threadIdx.x] = normalisers(mine, scoring);
      write_stats(mine, first_row, plan, scoring, split, results);
    }
    __syncthreads();
    const RowTile staged{shared_address(shared.q) + group * OWN_PANELS * RowTile::PANEL_BYTES};
    write_output<V_DIM / 2 / VEC>(total, shared.factors[threadIdx.x % WARPGROUP], staged, first_row,
                                  first_row, group * V_DIM / 2, plan, split, results);
    __syncthreads();
  });
  pdl_wait();
}
