// Fetches a split's rows with TMA.
//
// A tensor map has the axes (column, KV head, slot, page), and a box is 64 columns of `box_rows` slots of
// one page. Without pages, the slots are all the keys. dcp_cupy/_ops/cuda/tma.py makes the maps.
// The CTAs of a cluster want the same tiles, so each fetches some of the panels and multicasts them.
#pragma once

#include "common/wgmma.cuh"
#include "common/work.cuh"
#include "kv/tile.cuh"

// A split as tiles of KEYS keys. Lane i of a warp looks after box i of each tile.
template <int KEYS>
struct TmaTiles {
  const Plan& plan;
  const Cache& cache;
  const KvSplit& split;
  int box_rows;  // a power of two from 8 up to KEYS, which divides the page size
  int first_key, count;

  __device__ TmaTiles(const Plan& plan, const Cache& cache, const KvSplit& split, int box_rows)
      : plan(plan), cache(cache), split(split), box_rows(box_rows) {
    first_key = plan.table ? split.begin & -box_rows : split.begin;
    count = split.begin < split.end ? ceil_div(split.end - first_key, KEYS) : 0;
  }

  __device__ int key(int tile) const { return first_key + tile * KEYS; }

  // This lane's (slot, page). Ask early: it is a load from global memory. A page of -1 gives zeros.
  __device__ int2 locate(int tile) const {
    const int at = key(tile) + own_row();
    if (own_row() >= KEYS || at >= split.end) return {0, -1};
    if (!plan.table) return {split.table + at, 0};
    return {at % plan.page_size, page_of(plan, split.table, at)};
  }

  // WARPS whole warps, of which this is number `warp`, start the copy of a tile's first PANELS panels.
  template <int PANELS, int WARPS = 1, class TileType>
  __device__ void copy(const TileType& to, const TensorMap& map, int2 box, Mbarrier& landed,
                       int warp = 0) const {
    if (box.y >= cache.pages) report(plan.status, PAGE_OUTSIDE);
    if (warp == 0 && threadIdx.x % 32 == 0) landed.arrive_expect_tx(PANELS * TileType::PANEL_BYTES);
    __syncwarp();
    const unsigned long long policy = l2_policy(split.reads_keys_alone(plan));
    if (own_row() < KEYS) {
#pragma unroll
      for (int i = 0; i < PANELS; i += CLUSTER * WARPS)
        if (const int panel = i + CLUSTER * warp + own_panel(); panel < PANELS)
          tma_load_4d<CLUSTER>(to.at(own_row(), 0, 0) + panel * TileType::PANEL_BYTES, map,
                               {64 * panel, split.kv_head, box.x, box.y}, landed, policy);
    }
    __syncwarp();
  }

  template <int PANELS>
  __device__ void prefetch(const TensorMap& map, int2 box) const {
    for (int panel = own_panel(); box.y >= 0 && panel < PANELS; panel += CLUSTER)
      tma_prefetch_4d(map, {64 * panel, split.kv_head, box.x, box.y});
    __syncwarp();
  }

  // A box also brings the slots around the split, which may hold NaN. As keys they are masked; as values
  // they must be cleared, by a whole warpgroup, for which `barrier` is a free number.
  template <int PANELS, class TileType>
  __device__ void zero_rows_outside_split(const TileType& values, int tile, int barrier) const {
    if (key(tile) >= split.begin && key(tile + 1) <= split.end) return;
#pragma unroll 1
    for (int row = threadIdx.x % WARPGROUP / 8; row < KEYS; row += WARPGROUP / 8) {
      if (key(tile) + row >= split.begin && key(tile) + row < split.end) continue;
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel)
        store_shared(values.at(0, row, 8 * panel + threadIdx.x % 8), splat(0));
    }
    fence_proxy_async();
    named_barrier_sync(barrier, WARPGROUP);
  }

 private:
  __device__ int own_row() const { return threadIdx.x % 32 * box_rows; }
  __device__ static int own_panel() { return CLUSTER > 1 ? cluster_rank() : 0; }
};
