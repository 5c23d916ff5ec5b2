// Absorbed MLA with a latent of 512 on Hopper's wgmma, for 16-bit types.
//
// Defines: QK_DIM (512, plus a rope part of up to 64 in steps of 8), V_DIM (512), BIASED.
// Include mla_products.cuh or mla_fp8_products.cuh first.
//
// A CTA has 64 query rows, three warpgroups and a pipeline of tiles of 64 keys. The QK warpgroup computes the
// scores and the softmax, and puts each tile's weights in the place of the tile's rope part. The two PV
// warpgroups multiply those weights by the values, one tile behind. Each holds half of the output's columns.
//
// The PV warpgroups also fill the tiles, through a Producer. It has WRITERS, and these methods:
// - prefetch(warp): called by the QK warps as they wait for the split before to end. It may fetch into L2.
// - start(is_first): fills the first stages. Before the last it meets QK in cluster_sync().
// - meanwhile(tile): runs before the tile's product has ended.
// - refill(tile): runs after they have released the tile's stage.
#pragma once

#include "kv/pipeline.cuh"

struct Shared {
  char tiles[STAGES][KeyTile::BYTES];
  QueryRest q_rest;
  float2 factors[STAGES][SIDE / 2];  // for each pair of rows that a lane holds
  Pipeline<STAGES> pipeline;
  Mbarrier weighed[STAGES], q_landed;
  Mbarrier landed[STAGES];  // for a Producer that has more to do before a stage is full
  KvSplit split;            // the PV warpgroups' copy: they have no registers for it

  __device__ KeyTile tile(unsigned use) const { return {shared_address(tiles[use % STAGES])}; }
  __device__ Panel weights(unsigned use) const { return {tile(use).base + LATENT_PANELS * Panel::BYTES}; }
  // They come with the last tile's weights, in the place of the queries.
  __device__ float2* normalisers() { return reinterpret_cast<float2*>(&q_rest); }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "as tilings.py reserves");

// Meets the whole cluster, once this thread is done with the pipeline's stages.
__device__ inline void leave_stages() {
  fence_proxy_async();
  cluster_sync();
}

// `use` and `splits` count the tiles and the splits that have gone before.
template <class Producer>
__device__ void qk_warpgroup(Shared& shared, const Producer& producer, unsigned use, unsigned splits,
                             const Queries& queries, const Scoring& scoring, const Results& results) {
  const auto& tiles = producer.tiles;
  const Plan& plan = tiles.plan;
  const KvSplit& split = tiles.split;
  const int lane = threadIdx.x % 32, own_row = first_row() + lane % 16;
  const char* query = own_row < split.rows ? queries.row(plan, split, own_row) : nullptr;

  if (splits) {  // the PV warpgroups still have a tile to multiply, and an output to write
    constexpr int ITEM_BYTES = QkProducts::STAGED_BYTES / V_DIM;
    if (query && lane < 16) prefetch_bytes_to_l2(query, ITEM_BYTES * QK_DIM / 16 * 16);
    producer.prefetch(threadIdx.x / 32);
    leave_stages();
  }

  // The queries pass through the stage that is filled last, row after row. Rows that the work tile lacks
  // repeat its last: a warp's rows move their peaks together, so stale bytes would change the rounding.
  constexpr int BYTES = QkProducts::STAGED_BYTES;
  const unsigned staged = shared.tile(use + STAGES - 1).base + min(own_row, split.rows - 1) * (BYTES + 16);
  QkProducts products{shared.q_rest};
  pdl_wait_and_launch_dependents();
  if (threadIdx.x == 0) shared.q_landed.arrive_expect_tx(split.rows * BYTES);
  if (query && lane < 16) tma_load_1d(staged, query, BYTES, shared.q_landed, l2_policy(true));
  __syncwarp();
  products.start_rest(query, queries.view.data);
  FragmentRows<Weight> mine(plan, scoring, split, first_row());
  shared.q_landed.wait(splits);
  products.load_queries(own_row, staged + lane / 16 * 16);
  leave_stages();

  // PV is told of a tile only once the next one's QK products are under way. Its products then run under its
  // softmax, instead of competing with it and leaving the tensor cores idle after.
  for (int tile = 0; tile < tiles.count; ++tile) {
    const KeyTile keys = shared.tile(use + tile);
    shared.pipeline.consumer_wait(use + tile);
    float dots[SIDE / 8][4];
    products.start(dots, keys, [&] { shared.weighed[(use + tile - 1) % STAGES].arrive(tile > 0); });
    wgmma_finish(dots);
    named_barrier_sync(QK_BARRIER, WARPGROUP);  // no warp reads the keys any more
    tiles.template zero_rows_outside_split<LATENT_PANELS>(keys, tile, QK_BARRIER);

    shared.factors[(use + tile) % STAGES][threadIdx.x / 4] = mine.weigh(dots, tiles.key(tile), plan, scoring);
    constexpr int STEPS = SIDE * sizeof(Weight) / 32;
    unsigned weights[STEPS][4];
    pack_weights(dots, weights);
#pragma unroll
    for (int n = 0; n < STEPS; ++n)
      stmatrix(shared.weights(use + tile).at(first_row(), lane % 16, 2 * n + lane / 16), weights[n]);
  }
  shared.normalisers()[threadIdx.x / 4] = normalisers(mine, scoring);
  shared.weighed[(use + tiles.count - 1) % STAGES].arrive(tiles.count > 0);
  write_stats(mine, first_row(), plan, scoring, split, results);
}

template <class Producer>
__device__ void pv_warpgroup(Shared& shared, Producer producer, unsigned use, bool is_first, int half,
                             const Results& results) {
  producer.start(is_first);
  prefetch(results.outbox, producer.tiles.plan);
  PvProducts products{half};
  for (int tile = 0; tile < producer.tiles.count; ++tile) {
    const unsigned each = use + tile;
    shared.weighed[each % STAGES].wait(each / STAGES);
    fence_proxy_async();  // for the weights; the QK warpgroup has no time to spare for it
    products.add(shared.weights(each), shared.tile(each), shared.factors[each % STAGES],
                 [&] { producer.meanwhile(tile); });
    shared.pipeline.consumer_release(each);
    producer.refill(tile);
  }
  named_barrier_sync(PV_BARRIER, 2 * WARPGROUP);  // every tile is done with
  products.write(shared.tile(0).base, shared.normalisers(), producer.tiles.count > 0, producer.tiles.plan,
                 producer.tiles.split, results);
}

// The whole kernel. `producer_for(shared, split, use)` makes a split's Producer.
template <class Producer, class ProducerFor>
__device__ void attend_mla(const Queries& queries, const Rows& rows, const Plan& plan, const Scoring& scoring,
                           const Results& results, ProducerFor producer_for) {
  extern __shared__ __align__(1024) char bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  const int group = warpgroup_index();
  if (threadIdx.x == 0) {
    shared.pipeline.init(Producer::WRITERS, 2 * WARPGROUP / 32);
    for (Mbarrier& barrier : shared.weighed) barrier.init(WARPGROUP);
    shared.q_landed.init(1);
    if (FORMAT != PLAIN)
      for (Mbarrier& barrier : shared.landed) barrier.init(1);
    fence_proxy_async();
    fence_mbarrier_init();
  }
  cluster_sync();

  unsigned use = 0;
  if (group == 0) {
    setmaxnreg<QK_REGISTERS>();
    unsigned splits = 0;
    for_each_split(plan, rows, [&](const KvSplit& split, bool) {
      const Producer producer = producer_for(shared, split, use);
      qk_warpgroup(shared, producer, use, splits++, queries, scoring_of(scoring, split), results);
      use += producer.tiles.count;
    });
  } else {
    setmaxnreg<PV_REGISTERS>();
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
    shared.pipeline.producer_tail(use);
  }
  pdl_wait_and_launch_dependents();
}
