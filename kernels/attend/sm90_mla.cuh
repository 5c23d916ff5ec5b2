// Absorbed MLA with a latent of 512 on Hopper's wgmma, for 16-bit types.
//
// Defines: QK_DIM (512, plus a rope part of up to 64 in steps of 8), V_DIM (512), BIASED.
//
// A CTA has 64 query rows and three warpgroups. The QK warpgroup computes the scores and the softmax. It
// keeps the queries' latent part in registers, which leaves shared memory room for a pipeline of three tiles
// of 64 keys, and it puts each tile's weights in the place of the tile's rope part. The two PV warpgroups
// multiply those weights by the values, one tile behind. Each holds half of the output's columns.
//
// The PV warpgroups also fill the tiles, through a Producer. It has PRODUCER_WARPS, and these methods:
// - start(is_first): fills the first stages. Before the last it meets QK in cluster_sync().
// - look_ahead(tile): runs before they wait for a tile's weights.
// - meanwhile(tile): runs under the tile's product.
// - refill(tile): runs after they have released the tile's stage.
#pragma once

#include "attend/output.cuh"
#include "common/wgmma.cuh"
#include "kv/pipeline.cuh"

static_assert(V_DIM == 512 && QK_DIM >= 512 && QK_DIM <= 576, "see above");
constexpr int SIDE = 64, STAGES = 3, LATENT_PANELS = 8;
using KeyTile = Tile<SIDE, 576>;
using Panel = Tile<SIDE, 64>;
constexpr int PANELS = ceil_div(QK_DIM, 64);
// The PV warpgroups need 160 registers, which leaves QK one step short of holding the whole latent part.
constexpr int HELD_STEPS = V_DIM / 16 - 1;
constexpr int SIGNAL_STEP = 28;  // late enough that the PV products queue behind all QK products
constexpr int QK_BARRIER = 1, PV_BARRIER = 2;  // numbers

struct Shared {
  char tiles[STAGES][KeyTile::BYTES];
  char q_rope[Panel::BYTES];
  Strip q_rest;
  float2 factors[STAGES][SIDE / 2];  // for each pair of rows that a lane holds
  Pipeline<STAGES> pipeline;
  Mbarrier weighed[STAGES], q_landed;
  KvSplit split;  // the PV warpgroups' copy: they have no registers for it

  __device__ KeyTile tile(unsigned use) const { return {shared_address(tiles[use % STAGES])}; }
  __device__ Panel weights(unsigned use) const { return {tile(use).base + LATENT_PANELS * Panel::BYTES}; }
  __device__ float2& factor(unsigned use) { return factors[use % STAGES][threadIdx.x % WARPGROUP / 4]; }
  // It comes with the last tile's weights, in the place of the queries.
  __device__ float2& normaliser() { return reinterpret_cast<float2*>(q_rope)[threadIdx.x % WARPGROUP]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "as tilings.py reserves");

__device__ inline int first_row() { return warp_index() % 4 * 16; }

// Meets the whole cluster, once this thread is done with the pipeline's stages.
__device__ inline void leave_stages() {
  fence_proxy_async();
  cluster_sync();
}

// `use` and `splits` count the tiles and the splits that have gone before.
template <class Tiles>
__device__ void qk_warpgroup(Shared& shared, const Tiles& tiles, unsigned use, unsigned splits,
                             const Queries& queries, const Scoring& scoring, const Results& results) {
  const Plan& plan = tiles.plan;
  const KvSplit& split = tiles.split;
  const int lane = threadIdx.x % 32, own_row = first_row() + lane % 16;
  const char* query = own_row < split.rows ? queries.row(plan, split, own_row) : nullptr;

  // The queries' latent part passes through the stage that is filled last, row after row. Rows that the
  // work tile lacks hold anything, which reaches no other row.
  constexpr int LATENT_BYTES = V_DIM * sizeof(Elem);
  const unsigned q_latent = shared.tile(use + STAGES - 1).base + own_row * (LATENT_BYTES + 16);
  const Tile<SIDE, QK_DIM - V_DIM> q_rope{shared_address(shared.q_rope)};
  pdl_wait_and_launch_dependents();
  if (threadIdx.x == 0) shared.q_landed.arrive_expect_tx(split.rows * LATENT_BYTES);
  if (query && lane < 16) tma_load_1d(q_latent, query, LATENT_BYTES, shared.q_landed, l2_policy(true));
  __syncwarp();
  q_rope.fill(first_row(), query ? query + LATENT_BYTES : nullptr, 0, queries.view.data);
  cp_async_commit();
  FragmentRows mine(plan, scoring, split, first_row());
  shared.q_landed.wait(splits);
  unsigned q[HELD_STEPS][4];
#pragma unroll
  for (int step = 0; step < HELD_STEPS; ++step) ldmatrix(q[step], q_latent + 32 * step + lane / 16 * 16);
  shared.q_rest.vectors[lane / 16][own_row] = load_shared(q_latent + 32 * HELD_STEPS + lane / 16 * 16);
  cp_async_wait<0>();
  leave_stages();

  // PV is told of a tile only once the next one's QK products are under way. Its products then run under its
  // softmax, instead of competing with it and leaving the tensor cores idle after.
  for (int tile = 0; tile < tiles.count; ++tile) {
    const KeyTile keys = shared.tile(use + tile);
    const Operand k = Operand::of(keys), rope = Operand::of(q_rope);
    shared.pipeline.consumer_wait(use + tile);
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
    named_barrier_sync(QK_BARRIER, WARPGROUP);  // no warp reads the keys any more
    tiles.template zero_rows_outside_split<LATENT_PANELS>(keys, tile, QK_BARRIER);

    shared.factor(use + tile) = mine.weigh(dots, tiles.key(tile), plan, scoring);
    unsigned weights[SIDE / 16][4];
    pack_weights(dots, weights);
#pragma unroll
    for (int n = 0; n < SIDE / 16; ++n)
      stmatrix(shared.weights(use + tile).at(first_row(), lane % 16, 2 * n + lane / 16), weights[n]);
  }
  shared.normaliser() = normalisers(mine, scoring);
  shared.weighed[(use + tiles.count - 1) % STAGES].arrive(tiles.count > 0);
  write_stats(mine, first_row(), plan, scoring, split, results);
}

template <class Producer>
__device__ void pv_warpgroup(Shared& shared, Producer producer, unsigned use, bool is_first, int half,
                             const Results& results) {
  const int own_panels = half * LATENT_PANELS / 2 * Panel::BYTES;
  producer.start(is_first);
  float total[V_DIM / 16][4] = {};
  for (int tile = 0; tile < producer.tiles.count; ++tile) {
    const unsigned each = use + tile;
    const Operand weights = Operand::of(shared.weights(each)),
                  values = Operand::of(shared.tile(each)).after(own_panels);
    producer.look_ahead(tile);
    shared.weighed[each % STAGES].wait(each / STAGES);
    fence_proxy_async();  // for the weights; the QK warpgroup has no time to spare for it
    rescale(total, shared.factor(each));
    wgmma_start(total, [&] {
#pragma unroll
      for (int n = 0; n < SIDE / 16; ++n) wgmma_rows_by_panels(total, weights.columns(n), values.rows(n));
    });
    producer.meanwhile(tile);
    wgmma_finish(total);
    shared.pipeline.consumer_release(each);
    producer.refill(tile);
  }
  named_barrier_sync(PV_BARRIER, 2 * WARPGROUP);  // every tile is done with
  const float2 normaliser = producer.tiles.count ? shared.normaliser() : float2{};
  const KeyTile staged{shared.tile(0).base + own_panels};
  write_output<V_DIM / 2 / VEC>(total, normaliser, staged, first_row(), first_row(), half * V_DIM / 2,
                                producer.tiles.plan, producer.tiles.split, results);
}

// The whole kernel. `producer_for(shared, split, use)` makes a split's Producer.
template <class Producer, class ProducerFor>
__device__ void attend_mla(const Queries& queries, const Rows& rows, const Plan& plan, const Scoring& scoring,
                           const Results& results, ProducerFor producer_for) {
  extern __shared__ __align__(1024) char bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  const int group = warpgroup_index();
  if (threadIdx.x == 0) {
    shared.pipeline.init(Producer::PRODUCER_WARPS, 2 * WARPGROUP / 32);
    for (Mbarrier& barrier : shared.weighed) barrier.init(WARPGROUP);
    shared.q_landed.init(1);
    fence_proxy_async();
    fence_mbarrier_init();
  }
  cluster_sync();

  unsigned use = 0;
  if (group == 0) {
    setmaxnreg_inc<184>();
    unsigned splits = 0;
    for_each_split(plan, rows, [&](const KvSplit& split, bool is_first) {
      if (!is_first) leave_stages();
      const auto tiles = producer_for(shared, split, use).tiles;
      qk_warpgroup(shared, tiles, use, splits++, queries, scoring, results);
      use += tiles.count;
    });
  } else {
    setmaxnreg_dec<160>();
    for_each_split(plan, rows, [&](const KvSplit& split, bool is_first) {
      if (!is_first) leave_stages();
      if (threadIdx.x == WARPGROUP) shared.split = split;
      named_barrier_sync(PV_BARRIER, 2 * WARPGROUP);
      Producer producer = producer_for(shared, shared.split, use);
      producer.tiles.count =
          producer_for(shared, split, use).tiles.count;  // which the compiler knows a warp agrees on
      pv_warpgroup(shared, producer, use, is_first, group - 1, results);
      __syncwarp();
      use += producer.tiles.count;
    });
  }
  pdl_wait_and_launch_dependents();
}
