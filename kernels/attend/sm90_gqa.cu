// Paged split-KV attention on Hopper's wgmma and tensor copy engine, for 16-bit types and tall units.
//
// Defines: QK_DIM and V_DIM (multiples of 8), BIASED, TILE_KEYS (64 or 128), STAGES.
//
// Two warps stream K and V through a ring each, and run ahead from piece to piece. Two warpgroups hold 64
// query rows each. They take turns at the tensor cores, so that one's softmax runs under the other's
// products.
#include "attend/output.cuh"
#include "kv/boxes.cuh"
#include "kv/ring.cuh"

using QueryTile = Tile<64, QK_DIM>;
using KeyTile = Tile<TILE_KEYS, QK_DIM>;
using ValueTile = Tile<TILE_KEYS, V_DIM>;
using Tiles = BoxedTiles<TILE_KEYS>;
constexpr int OWN_BYTES = QK_DIM > V_DIM ? QueryTile::BYTES : Tile<64, V_DIM>::BYTES;
constexpr int OWN_BARRIER = 1, TURN_BARRIER = 3;  // numbers; each is followed by the second warpgroup's

struct Shared {
  char own[2][OWN_BYTES];  // a warpgroup's queries, and at the end its output
  char k[STAGES][KeyTile::BYTES];
  char v[STAGES][ValueTile::BYTES];
  Ring<STAGES> keys, values;

  __device__ KeyTile key_tile(unsigned use) const { return {shared_address(k[use % STAGES])}; }
  __device__ ValueTile value_tile(unsigned use) const { return {shared_address(v[use % STAGES])}; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "as programs.py reserves");

// A warp streams a piece's keys, or its values, through their ring.
template <class TileType>
__device__ void fetch(const Tiles& tiles, const TensorMap& map, Ring<STAGES>& ring, const char* buffers,
                      unsigned use, bool is_first) {
  int2 box = tiles.locate(0), next = tiles.locate(1);
  if (is_first) {
    // The kernel ahead may still be storing this step's tokens. L2 is coherent, so fetching into it is
    // safe where reading would not be.
    tiles.prefetch<TileType::PANELS>(map, box);
    tiles.prefetch<TileType::PANELS>(map, next);
    follow_prior_kernel();
  }
  for (int tile = 0; tile < tiles.count; ++tile, ++use) {
    const int2 after_next = tiles.locate(tile + 2);
    const TileType to{shared_address(buffers) + use % STAGES * TileType::BYTES};
    tiles.copy<TileType::PANELS>(to, map, box, ring.claim(use));
    box = next, next = after_next;
  }
}

__device__ void attend_rows(Shared& shared, const Tiles& tiles, unsigned use, int group,
                            const Queries& queries, const Scoring& scoring, const Results& results) {
  const Plan& plan = tiles.plan;
  const Piece& piece = tiles.piece;
  const int warp_row = warp_index() % 4 * 16, first_row = 64 * group + warp_row;
  const int own_row = first_row + threadIdx.x % 16;
  const char* query = own_row < piece.rows ? queries.row(plan, piece, own_row) : nullptr;
  const QueryTile q{shared_address(shared.own[group])};
  FragmentRows mine(plan, scoring, piece, first_row);
  follow_prior_kernel();
  q.fill(warp_row, query, 0, queries.view.data);
  commit_copies();
  wait_for_copies<0>();
  publish_shared();
  meet(OWN_BARRIER + group, WARPGROUP);

  float dots[TILE_KEYS / 8][4], total[8 * ValueTile::PANELS][4] = {};
  unsigned weights[TILE_KEYS / 16][4];
  const bool shares = piece.rows > 64;
  const auto take_turn = [&] {
    if (shares) meet(TURN_BARRIER + group, 2 * WARPGROUP);
  };
  const auto give_turn = [&] {
    if (shares) pass_by(TURN_BARRIER + 1 - group, 2 * WARPGROUP);
  };
  const auto start_dots = [&](int tile) {
    const Operand left = Operand::of(q), k = Operand::of(shared.key_tile(use + tile));
    wgmma_start(dots, [&] {
      wgmma_rows_by_rows<false>(dots, left, k);
#pragma unroll
      for (int step = 1; step < ceil_div(QK_DIM, 16); ++step)
        wgmma_rows_by_rows<true>(dots, left.columns(step), k.columns(step));
    });
  };
  const auto await_values = [&](int tile) {
    shared.values.await(use + tile);
    tiles.clear_strangers<ValueTile::PANELS>(shared.value_tile(use + tile), tile, OWN_BARRIER + group);
  };
  const auto start_values = [&](int tile) {
    const Operand v = Operand::of(shared.value_tile(use + tile));
    wgmma_start(total, [&] {
#pragma unroll
      for (int n = 0; n < TILE_KEYS / 16; ++n)
        wgmma_registers_by_panels<ValueTile::PANELS>(total, weights[n], v.rows(n));
    });
  };

  if (tiles.count) {
    if (group == 1) give_turn();
    shared.keys.await(use);
    take_turn();
    start_dots(0);
    give_turn();
    wgmma_finish(dots);
    shared.keys.release(use);
    mine.weigh(dots, tiles.key(0), plan, scoring);
    pack_weights(dots, weights);
    await_values(0);

    // A tile's softmax runs under the product of the tile before with its values.
    for (int tile = 1; tile < tiles.count; ++tile) {
      shared.keys.await(use + tile);
      take_turn();
      start_dots(tile);
      start_values(tile - 1);
      give_turn();
      wgmma_finish<1>(dots);
      shared.keys.release(use + tile);
      const float2 factor = mine.weigh(dots, tiles.key(tile), plan, scoring);
      wgmma_finish(total);
      shared.values.release(use + tile - 1);
      rescale(total, factor);
      pack_weights(dots, weights);
      await_values(tile);
    }

    take_turn();
    start_values(tiles.count - 1);
    if (group == 0) give_turn();
    wgmma_finish(total);
    shared.values.release(use + tiles.count - 1);
  }
  const float2 normaliser = normalisers(mine, scoring);
  write_lse(mine, first_row, plan, piece, results);
  write_output<V_DIM / VEC>(total, normaliser, q, warp_row, first_row, 0, plan, piece, results);
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
    attend(View<Elem, 4> q, int heads_per_rank, Rows rows, Cache cache, Plan plan, Scoring scoring, Elem* out,
           float* lse, Elem* extra_out, float* extra_lse, const __grid_constant__ Boxes boxes) {
  extern __shared__ __align__(1024) char bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  const int group = warpgroup_index();
  if (threadIdx.x == 0) {
    shared.keys.init(1, 2 * WARPGROUP / 32);
    shared.values.init(1, 2 * WARPGROUP / 32);
    publish_shared();
  }
  __syncthreads();

  unsigned use = 0;
  if (group == 2) {
    yield_registers<56>();
    if (const int warp = warp_index() % 4; warp < 2) {
      for_each_piece(plan, rows, [&](const Piece& piece, bool is_first) {
        const Tiles tiles(plan, cache, piece, boxes.rows);
        if (warp == 0) fetch<KeyTile>(tiles, boxes.k, shared.keys, shared.k[0], use, is_first);
        if (warp == 1) fetch<ValueTile>(tiles, boxes.v, shared.values, shared.v[0], use, is_first);
        use += tiles.count;
      });
    }
    follow_prior_kernel();
  } else {
    take_registers<224>();
    for_each_piece(plan, rows, [&](const Piece& piece, bool) {
      const Tiles tiles(plan, cache, piece, boxes.rows);
      if (64 * group < piece.rows) {
        attend_rows(shared, tiles, use, group, {q, heads_per_rank}, scoring,
                    {out, lse, extra_out, extra_lse, V_DIM});
      } else {  // no rows, but the rings count on this warpgroup
        follow_prior_kernel();
        for (unsigned each = use; each < use + tiles.count; ++each) {
          shared.keys.await(each), shared.keys.release(each);
          shared.values.await(each), shared.values.release(each);
        }
      }
      __syncwarp();
      use += tiles.count;
    });
  }
}
