// Absorbed MLA with a latent of 512 on Hopper's wgmma, for 16-bit types.
//
// Defines: QK_DIM (512, plus a rope part of up to 64 in steps of 8), V_DIM (512), BIASED.
//
// A block has 64 query rows and three warpgroups. The scorer keeps the queries' latent part in registers,
// which leaves shared memory room for three tiles of 64 keys. It puts each tile's weights in the place of
// its rope part. The two mixers each hold half of the output's columns, and work one tile behind.
//
// The mixers also fill the tiles, through a Feeder. It has WRITING_WARPS, and is called at these points:
// - start(is_first): fills the first tiles. Before the ring's last it calls meet_cluster(), like the scorer.
// - look_ahead(tile): before the mixers wait for a tile's weights.
// - meanwhile(tile): while its product runs.
// - refill(tile): after they have released it.
#pragma once

#include "attend/output.cuh"
#include "common/wgmma.cuh"
#include "kv/ring.cuh"

static_assert(V_DIM == 512 && QK_DIM >= 512 && QK_DIM <= 576, "see above");
constexpr int SIDE = 64, STAGES = 3, LATENT_PANELS = 8;
using KeyTile = Tile<SIDE, 576>;
using Panel = Tile<SIDE, 64>;
constexpr int PANELS = ceil_div(QK_DIM, 64);
// The mixers need 160 registers, which leaves the scorer one step short of holding the whole latent part.
constexpr int HELD_STEPS = V_DIM / 16 - 1;
constexpr int SIGNAL_STEP = 28;  // late enough that the mixers' products queue behind all of the scorer's
constexpr int SCORER_BARRIER = 1, MIXER_BARRIER = 2;  // numbers

struct Shared {
  char tiles[STAGES][KeyTile::BYTES];
  char q_rope[Panel::BYTES];
  Strip q_rest;
  float2 factors[STAGES][SIDE / 2];  // for each pair of rows that a lane holds
  Ring<STAGES> ring;
  Barrier weighed[STAGES], q_landed;
  Piece piece;  // the mixers' copy: they have no registers for it

  __device__ KeyTile tile(unsigned use) const { return {shared_address(tiles[use % STAGES])}; }
  __device__ Panel weights(unsigned use) const { return {tile(use).base + LATENT_PANELS * Panel::BYTES}; }
  __device__ float2& factor(unsigned use) { return factors[use % STAGES][threadIdx.x % WARPGROUP / 4]; }
  // It comes with the last tile's weights, in the place of the queries.
  __device__ float2& normaliser() { return reinterpret_cast<float2*>(q_rope)[threadIdx.x % WARPGROUP]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "as programs.py reserves");

__device__ inline int first_row() { return warp_index() % 4 * 16; }

// Meets the twin block, if there is one, once this thread is done with the ring's buffers.
__device__ inline void leave_buffers() {
  publish_shared();
  meet_cluster();
}

// `use` and `pieces` count the tiles and the pieces that have gone before.
template <class Tiles>
__device__ void score(Shared& shared, const Tiles& tiles, unsigned use, unsigned pieces,
                      const Queries& queries, const Scoring& scoring, const Results& results) {
  const Plan& plan = tiles.plan;
  const Piece& piece = tiles.piece;
  const int lane = threadIdx.x % 32, own_row = first_row() + lane % 16;
  const char* query = own_row < piece.rows ? queries.row(plan, piece, own_row) : nullptr;

  // The queries' latent part passes through the buffer that is filled last, row after row. Rows that the
  // unit lacks hold anything, which reaches no other row.
  constexpr int LATENT_BYTES = V_DIM * sizeof(Elem);
  const unsigned q_latent = shared.tile(use + STAGES - 1).base + own_row * (LATENT_BYTES + 16);
  const Tile<SIDE, QK_DIM - V_DIM> q_rope{shared_address(shared.q_rope)};
  follow_prior_kernel();
  if (threadIdx.x == 0) shared.q_landed.arrive_expecting(piece.rows * LATENT_BYTES);
  if (query && lane < 16) copy_bytes(q_latent, query, LATENT_BYTES, shared.q_landed, l2_policy(true));
  __syncwarp();
  q_rope.fill(first_row(), query ? query + LATENT_BYTES : nullptr, 0, queries.view.data);
  commit_copies();
  FragmentRows mine(plan, scoring, piece, first_row());
  shared.q_landed.wait(pieces);
  unsigned q[HELD_STEPS][4];
#pragma unroll
  for (int step = 0; step < HELD_STEPS; ++step) load_matrices(q[step], q_latent + 32 * step + lane / 16 * 16);
  shared.q_rest.vectors[lane / 16][own_row] = load_shared(q_latent + 32 * HELD_STEPS + lane / 16 * 16);
  wait_for_copies<0>();
  leave_buffers();

  // The mixers hear of a tile only once the next one's products are under way. Theirs then run under its
  // softmax, instead of competing with it and leaving the tensor cores idle after.
  for (int tile = 0; tile < tiles.count; ++tile) {
    const KeyTile keys = shared.tile(use + tile);
    const Operand k = Operand::of(keys), rope = Operand::of(q_rope);
    shared.ring.await(use + tile);
    float dots[SIDE / 8][4];
    wgmma_start(dots, [&] {
      wgmma_registers_by_rows<false>(dots, q[0], k);
#pragma unroll
      for (int step = 1; step < HELD_STEPS; ++step) {
        wgmma_registers_by_rows<true>(dots, q[step], k.columns(step));
        if (step == SIGNAL_STEP) shared.weighed[(use + tile - 1) % STAGES].arrive(tile > 0);
      }
      wgmma_strip_by_rows(dots, shared.q_rest, k.columns(HELD_STEPS));
#pragma unroll
      for (int step = 0; step < ceil_div(QK_DIM - V_DIM, 16); ++step)
        wgmma_rows_by_rows<true>(dots, rope.columns(step), k.columns(V_DIM / 16 + step));
    });
    wgmma_finish(dots);
    meet(SCORER_BARRIER, WARPGROUP);  // no warp reads the keys any more
    tiles.template clear_strangers<LATENT_PANELS>(keys, tile, SCORER_BARRIER);

    shared.factor(use + tile) = mine.weigh(dots, tiles.key(tile), plan, scoring);
    unsigned weights[SIDE / 16][4];
    pack_weights(dots, weights);
#pragma unroll
    for (int n = 0; n < SIDE / 16; ++n)
      store_matrices(shared.weights(use + tile).at(first_row(), lane % 16, 2 * n + lane / 16), weights[n]);
  }
  shared.normaliser() = normalisers(mine, scoring);
  shared.weighed[(use + tiles.count - 1) % STAGES].arrive(tiles.count > 0);
  write_lse(mine, first_row(), plan, piece, results);
}

template <class Feeder>
__device__ void mix(Shared& shared, Feeder feeder, unsigned use, bool is_first, int half,
                    const Results& results) {
  const int own_panels = half * LATENT_PANELS / 2 * Panel::BYTES;
  feeder.start(is_first);
  float total[V_DIM / 16][4] = {};
  for (int tile = 0; tile < feeder.tiles.count; ++tile) {
    const unsigned each = use + tile;
    const Operand weights = Operand::of(shared.weights(each)),
                  values = Operand::of(shared.tile(each)).after(own_panels);
    feeder.look_ahead(tile);
    shared.weighed[each % STAGES].wait(each / STAGES);
    publish_shared();  // the scorer's weights; it has no time to spare for this
    rescale(total, shared.factor(each));
    wgmma_start(total, [&] {
#pragma unroll
      for (int n = 0; n < SIDE / 16; ++n) wgmma_rows_by_panels(total, weights.columns(n), values.rows(n));
    });
    feeder.meanwhile(tile);
    wgmma_finish(total);
    shared.ring.release(each);
    feeder.refill(tile);
  }
  meet(MIXER_BARRIER, 2 * WARPGROUP);  // every tile is done with
  const float2 normaliser = feeder.tiles.count ? shared.normaliser() : float2{};
  const KeyTile staged{shared.tile(0).base + own_panels};
  write_output<V_DIM / 2 / VEC>(total, normaliser, staged, first_row(), first_row(), half * V_DIM / 2,
                                feeder.tiles.plan, feeder.tiles.piece, results);
}

// The whole kernel. `feeder_for(shared, piece, use)` makes a piece's Feeder.
template <class Feeder, class FeederFor>
__device__ void attend_mla(const Queries& queries, const Rows& rows, const Plan& plan, const Scoring& scoring,
                           const Results& results, FeederFor feeder_for) {
  extern __shared__ __align__(1024) char bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  const int group = warpgroup_index();
  if (threadIdx.x == 0) {
    shared.ring.init(Feeder::WRITING_WARPS, 2 * WARPGROUP / 32);
    for (Barrier& barrier : shared.weighed) barrier.init(WARPGROUP);
    shared.q_landed.init(1);
    publish_shared();
    publish_barriers();
  }
  meet_cluster();

  unsigned use = 0;
  if (group == 0) {
    take_registers<184>();
    unsigned pieces = 0;
    for_each_piece(plan, rows, [&](const Piece& piece, bool is_first) {
      if (!is_first) leave_buffers();
      const auto tiles = feeder_for(shared, piece, use).tiles;
      score(shared, tiles, use, pieces++, queries, scoring, results);
      use += tiles.count;
    });
  } else {
    yield_registers<160>();
    for_each_piece(plan, rows, [&](const Piece& piece, bool is_first) {
      if (!is_first) leave_buffers();
      if (threadIdx.x == WARPGROUP) shared.piece = piece;
      meet(MIXER_BARRIER, 2 * WARPGROUP);
      Feeder feeder = feeder_for(shared, shared.piece, use);
      feeder.tiles.count =
          feeder_for(shared, piece, use).tiles.count;  // which the compiler knows a warp agrees on
      mix(shared, feeder, use, is_first, group - 1, results);
      __syncwarp();
      use += feeder.tiles.count;
    });
  }
  follow_prior_kernel();
}
