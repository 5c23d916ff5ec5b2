// Paged split-KV attention on Hopper's wgmma, for 16-bit types and work tiles of many rows.
//
// Defines: QK_DIM and V_DIM (multiples of 8), BIASED, TILE_KEYS (64 or 128), STAGES.
//
// The warps are specialised. Producer warps stream K and V through a pipeline each, and run ahead from split
// to split. Two consumer warpgroups hold 64 query rows each. They take turns at the tensor cores (ping-pong),
// so that one's softmax runs under the other's products.
//
// A Producer has WARPS_PER_PIPELINE, WRITERS, REGISTERS, a split's `tiles`, and `stream`, which sends those
// through a pipeline. LEAVES_FENCE says that the consumers must fence what it wrote before wgmma reads it.
#pragma once

#include "attend/output.cuh"
#include "common/wgmma.cuh"
#include "kv/pipeline.cuh"

using QueryTile = Tile<64, QK_DIM>;
using KeyTile = Tile<TILE_KEYS, QK_DIM>;
using ValueTile = Tile<TILE_KEYS, V_DIM>;
constexpr int OWN_BYTES = QK_DIM > V_DIM ? QueryTile::BYTES : Tile<64, V_DIM>::BYTES;
constexpr int OWN_BARRIER = 1, TURN_BARRIER = 3;  // numbers; each is followed by the second warpgroup's

// `use` counts the tiles that have gone before.
template <class TileType>
__device__ inline TileType stage_of(const char* stages, unsigned use) {
  return {shared_address(stages) + use % STAGES * TileType::BYTES};
}

struct Shared {
  char own[2][OWN_BYTES];  // a warpgroup's queries, and at the end its output
  char k[STAGES][KeyTile::BYTES];
  char v[STAGES][ValueTile::BYTES];
  Pipeline<STAGES> keys, values;

  __device__ KeyTile key_tile(unsigned use) const { return stage_of<KeyTile>(k[0], use); }
  __device__ ValueTile value_tile(unsigned use) const { return stage_of<ValueTile>(v[0], use); }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "as tilings.py reserves");

template <bool FENCES, class Tiles>
__device__ void attend_rows(Shared& shared, const Tiles& tiles, unsigned use, int group,
                            const Queries& queries, const Scoring& scoring, const Results& results) {
  const Plan& plan = tiles.plan;
  const KvSplit& split = tiles.split;
  const int warp_row = warp_index() % 4 * 16, first_row = 64 * group + warp_row;
  const int own_row = first_row + threadIdx.x % 16;
  const char* query = own_row < split.rows ? queries.row(plan, split, own_row) : nullptr;
  const QueryTile q{shared_address(shared.own[group])};
  pdl_wait_and_launch_dependents();
  q.fill(warp_row, query, 0, queries.view.data);
  cp_async_commit();
  prefetch(results.outbox, plan);
  FragmentRows mine(plan, scoring, split, first_row);
  cp_async_wait<0>();
  fence_proxy_async();
  named_barrier_sync(OWN_BARRIER + group, WARPGROUP);

  float dots[TILE_KEYS / 8][4], total[8 * ValueTile::PANELS][4] = {};
  unsigned weights[TILE_KEYS / 16][4];
  const bool shares = split.rows > 64;
  const auto take_turn = [&] {
    if (shares) named_barrier_sync(TURN_BARRIER + group, 2 * WARPGROUP);
  };
  const auto give_turn = [&] {
    if (shares) named_barrier_arrive(TURN_BARRIER + 1 - group, 2 * WARPGROUP);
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
  const auto await = [&](const Pipeline<STAGES>& pipeline, int tile) {
    pipeline.consumer_wait(use + tile);
    if (FENCES) fence_proxy_async();
  };
  const auto await_values = [&](int tile) {
    await(shared.values, tile);
    tiles.template zero_rows_outside_split<ValueTile::PANELS>(shared.value_tile(use + tile), tile,
                                                              OWN_BARRIER + group);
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
    await(shared.keys, 0);
    take_turn();
    start_dots(0);
    give_turn();
    wgmma_finish(dots);
    shared.keys.consumer_release(use);
    mine.weigh(dots, tiles.key(0), plan, scoring);
    pack_weights(dots, weights);
    await_values(0);

    // A tile's softmax runs under the product of the tile before with its values.
    for (int tile = 1; tile < tiles.count; ++tile) {
      await(shared.keys, tile);
      take_turn();
      start_dots(tile);
      start_values(tile - 1);
      give_turn();
      wgmma_finish<1>(dots);
      shared.keys.consumer_release(use + tile);
      const float2 factor = mine.weigh(dots, tiles.key(tile), plan, scoring);
      wgmma_finish(total);
      shared.values.consumer_release(use + tile - 1);
      rescale(total, factor);
      pack_weights(dots, weights);
      await_values(tile);
    }

    take_turn();
    start_values(tiles.count - 1);
    if (group == 0) give_turn();
    wgmma_finish(total);
    shared.values.consumer_release(use + tiles.count - 1);
  }
  const float2 normaliser = normalisers(mine, scoring);
  write_stats(mine, first_row, plan, scoring, split, results);
  write_output<V_DIM / VEC>(total, normaliser, q, warp_row, first_row, 0, plan, split, results);
}

// The whole kernel. `producer_for(split)` makes a split's Producer.
template <class Producer, class ProducerFor>
__device__ void attend_gqa(const Queries& queries, const Rows& rows, const Plan& plan, const Scoring& scoring,
                           const Results& results, ProducerFor producer_for) {
  extern __shared__ __align__(1024) char bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  const int group = warpgroup_index();
  if (threadIdx.x == 0) {
    shared.keys.init(Producer::WRITERS, 2 * WARPGROUP / 32);
    shared.values.init(Producer::WRITERS, 2 * WARPGROUP / 32);
    fence_proxy_async();
  }
  __syncthreads();

  unsigned use = 0;
  if (group == 2) {
    setmaxnreg<Producer::REGISTERS>();
    if (const int pipeline = warp_index() % 4 / Producer::WARPS_PER_PIPELINE; pipeline < 2) {
      for_each_split(plan, rows, [&](const KvSplit& split, bool is_first) {
        const Producer producer = producer_for(split);
        if (pipeline == 0) producer.template stream<false, KeyTile>(shared.keys, shared.k[0], use, is_first);
        if (pipeline == 1)
          producer.template stream<true, ValueTile>(shared.values, shared.v[0], use, is_first);
        use += producer.tiles.count;
      });
    }
    pdl_wait_and_launch_dependents();
  } else {
    setmaxnreg<(3 * 168 - Producer::REGISTERS) / 2>();
    for_each_split(plan, rows, [&](const KvSplit& split, bool) {
      const auto tiles = producer_for(split).tiles;
      if (64 * group < split.rows) {
        attend_rows<Producer::LEAVES_FENCE>(shared, tiles, use, group, queries, scoring_of(scoring, split),
                                            results);
      } else {  // no rows, but the pipelines count on this warpgroup
        pdl_wait_and_launch_dependents();
        for (unsigned each = use; each < use + tiles.count; ++each) {
          shared.keys.consumer_wait(each), shared.keys.consumer_release(each);
          shared.values.consumer_wait(each), shared.values.consumer_release(each);
        }
      }
      __syncwarp();
      use += tiles.count;
    });
  }
}
