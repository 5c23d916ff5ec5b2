// Fetches a piece's rows with Hopper's tensor copy engine.
//
// A tensor map has the axes (column, KV head, slot, page), and a box is 64 columns of `box_rows` slots of
// one page. Without pages, the slots are all the keys. dcp_cupy/_ops/cuda/tensor_maps.py makes the maps.
// The blocks of a cluster want the same tiles, so each fetches its share of the panels for all.
#pragma once

#include "common/wgmma.cuh"
#include "common/work.cuh"
#include "kv/tile.cuh"

// A piece as tiles of KEYS keys. Lane i of a warp looks after box i of each tile.
template <int KEYS>
struct BoxedTiles {
  const Plan& plan;
  const Cache& cache;
  const Piece& piece;
  int box_rows;  // a power of two from 8 up to KEYS, which divides the page size
  int first_key, count;

  __device__ BoxedTiles(const Plan& plan, const Cache& cache, const Piece& piece, int box_rows)
      : plan(plan), cache(cache), piece(piece), box_rows(box_rows) {
    first_key = plan.table ? piece.begin & -box_rows : piece.begin;
    count = piece.begin < piece.end ? ceil_div(piece.end - first_key, KEYS) : 0;
  }

  __device__ int key(int tile) const { return first_key + tile * KEYS; }

  // This lane's (slot, page). Ask early: it is a load from global memory. A page of -1 gives zeros.
  __device__ int2 locate(int tile) const {
    const int at = key(tile) + own_row();
    if (own_row() >= KEYS || at >= piece.end) return {0, -1};
    if (!plan.table) return {piece.table + at, 0};
    return {at % plan.page_size, page_of(plan, piece.table, at)};
  }

  // The whole warp starts the copy of a tile's first PANELS panels.
  template <int PANELS, class TileType>
  __device__ void copy(const TileType& to, const TensorMap& map, int2 box, Barrier& landed) const {
    if (box.y >= cache.pages) report(plan.status, PAGE_OUTSIDE);
    if (threadIdx.x % 32 == 0) landed.arrive_expecting(PANELS * TileType::PANEL_BYTES);
    __syncwarp();
    const unsigned long long policy = l2_policy(piece.reads_keys_alone(plan));
    if (own_row() < KEYS) {
#pragma unroll
      for (int panel = own_panel(), i = 0; i < ceil_div(PANELS, CLUSTER); ++i, panel += CLUSTER)
        if (panel < PANELS)
          copy_box<CLUSTER>(to.at(own_row(), 0, 0) + panel * TileType::PANEL_BYTES, map,
                            {64 * panel, piece.kv_head, box.x, box.y}, landed, policy);
    }
    __syncwarp();
  }

  template <int PANELS>
  __device__ void prefetch(const TensorMap& map, int2 box) const {
    for (int panel = own_panel(); box.y >= 0 && panel < PANELS; panel += CLUSTER)
      prefetch_box(map, {64 * panel, piece.kv_head, box.x, box.y});
    __syncwarp();
  }

  // A box also brings the slots around the piece, which may hold NaN. As keys they are masked; as values
  // they must be cleared, by a whole warpgroup, for which `barrier` is a free number.
  template <int PANELS, class TileType>
  __device__ void clear_strangers(const TileType& values, int tile, int barrier) const {
    if (key(tile) >= piece.begin && key(tile + 1) <= piece.end) return;
#pragma unroll 1
    for (int row = threadIdx.x % WARPGROUP / 8; row < KEYS; row += WARPGROUP / 8) {
      if (key(tile) + row >= piece.begin && key(tile) + row < piece.end) continue;
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel)
        store_shared(values.at(0, row, 8 * panel + threadIdx.x % 8), splat(0));
    }
    publish_shared();
    meet(barrier, WARPGROUP);
  }

 private:
  __device__ int own_row() const { return threadIdx.x % 32 * box_rows; }
  __device__ static int own_panel() { return CLUSTER > 1 ? cluster_rank() : 0; }
};
