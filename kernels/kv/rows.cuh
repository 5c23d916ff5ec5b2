// Brings 8 rows of a tile from the cache to shared memory, as elements, whatever the cache's format.
//
// A warp calls start_rows, waits for those copies, and calls finish_rows. `own` is the tile from the first of
// the 8 rows on. Lane `first_lane + i` has the address of row i as `from`, which is null for a row of zeros.
//
// Quantised rows are widened in place. Their bytes land in the tile's last panels, and the panels are then
// written from the first on, so that none is overwritten before its bytes have been read.
//
// Addresses are worked out anew for each tile, from thread_index(): there are no registers to keep them.
#pragma once

#include "kv/format.cuh"
#include "kv/paged.cuh"
#include "kv/tile.cuh"
#include "kv/widen.cuh"

struct RowSource {
  const char* from;
  int first_lane;
  const char* any_address;
  unsigned long long policy;
  const char* scales;  // of the row at `from`, if they lie apart

  // Starts the copy of BYTES from byte `first` of each row, to the panels from `panel` on.
  template <int BYTES, int ROWS, int DIM>
  __device__ void copy(int first, const Tile<ROWS, DIM>& own, int panel) const {
    const Tile<ROWS, BYTES / 2> to{own.base + panel * own.PANEL_BYTES};
    to.template fill<8>(0, from && first ? from + first : from, first_lane, any_address, policy);
  }
};

__device__ inline const char* scales_of(const PagedRows& paged, int2 found) {
  return FORMAT == FP8_DS_V4 ? paged.row(paged.cache.v, found) : nullptr;
}

// In each panel a lane widens one block of 16 columns of one row. Neighbouring quads have rows r and r ^ 5,
// which lie in different banks both as bytes and as elements.
struct OwnBlock {
  unsigned lane = thread_index() % 32, row = lane / 8 ^ lane / 4 % 2 * 5, block = lane % 4;

  template <class TileType>
  __device__ void store(const TileType& own, int panel, const Block& wide) const {
    const unsigned to = own.at(0, row, 2 * block);
    store_shared(to + panel * own.PANEL_BYTES, wide.low);
    store_shared((to ^ 16) + panel * own.PANEL_BYTES, wide.high);
  }

  // Stores `widen(load(panel), panel)` for each of the first PANELS panels. A panel is loaded while the one
  // before it is widened.
  template <int PANELS, int UNROLL = PANELS, class TileType, class Load, class Widen>
  __device__ void widen_panels(const TileType& own, Load load, Widen widen) const {
    auto next = load(0);
#pragma unroll(UNROLL)
    for (int panel = 0; panel < PANELS; ++panel) {
      const auto stored = next;
      if (panel + 1 < PANELS) next = load(panel + 1);
      __syncwarp();
      store(own, panel, widen(stored, panel));
    }
  }

  // The same for e4m3 values that were copied to the panels from PANELS / 2 on.
  template <int PANELS, int UNROLL = PANELS, class TileType, class Widen>
  __device__ void widen_e4m3(const TileType& own, Widen widen) const {
    const unsigned from = own.at(0, row, 8 * (PANELS / 2) + block);
    const auto load = [&](int panel) {
      return load_shared((from ^ panel % 2 * 64) + panel / 2 * own.PANEL_BYTES);
    };
    widen_panels<PANELS, UNROLL>(own, load, widen);
  }

  // Turns a panel of bfloat16 values into elements.
  template <class TileType>
  __device__ void convert_bfloat16(const TileType& own, int panel) const {
#pragma unroll
    for (int i = 0; IS_HALF<Elem> && i < 2; ++i) {
      const unsigned at = own.at(0, row, 8 * panel + 2 * block + i);
      float x[VEC];
      unpack<BFloat16>(load_shared(at), x);
      store_shared(at, pack_saturating(x));
    }
  }
};

#if FORMAT == PLAIN
template <int ROWS, int DIM>
__device__ inline void start_rows(const Tile<ROWS, DIM>& own, const RowSource& source) {
  source.copy<2 * DIM>(0, own, 0);
}

template <int ROWS, int DIM>
__device__ inline void finish_rows(const Tile<ROWS, DIM>&) {}

#elif FORMAT == FP8
template <int ROWS, int DIM>
__device__ inline void start_rows(const Tile<ROWS, DIM>& own, const RowSource& source) {
  static_assert(DIM % 16 == 0, "whole vectors of bytes");
  source.copy<DIM>(0, own, own.PANELS / 2);
}

template <int ROWS, int DIM>
__device__ inline void finish_rows(const Tile<ROWS, DIM>& own) {
  __syncwarp();
  OwnBlock().widen_e4m3<Tile<ROWS, DIM>::PANELS>(own, [](uint4 stored, int) { return widen_e4m3(stored); });
}

// The same two steps for a warp with registers to spare. The bytes wait in those, which halves the traffic
// in shared memory.
template <int DIM>
struct HeldRows {
  uint4 blocks[ceil_div(DIM, 64)];

  __device__ void start(const OwnBlock& mine, const char* from, int first_lane) {
    const uint4* row = (const uint4*)__shfl_sync(WHOLE_WARP, (long long)from, first_lane + mine.row);
#pragma unroll
    for (int panel = 0; panel < ceil_div(DIM, 64); ++panel)
      blocks[panel] =
          row && 4 * panel + mine.block < DIM / 16 ? __ldcg(row + mine.block + 4 * panel) : splat(0);
  }

  template <int ROWS>
  __device__ void finish(const OwnBlock& mine, const Tile<ROWS, DIM>& own) const {
#pragma unroll
    for (int panel = 0; panel < own.PANELS; ++panel) mine.store(own, panel, widen_e4m3(blocks[panel]));
  }
};

#elif FORMAT == FP8_DS_MLA
// The scales land in the first panel, and the rope part in its own.
template <int ROWS>
__device__ inline void start_rows(const Tile<ROWS, 576>& own, const RowSource& source) {
  source.copy<LATENT_DIM>(0, own, 4);
  source.copy<16>(Format::SCALES_AT, own, 0);
  source.copy<2 * ROPE_DIM>(Format::ROPE_AT, own, 8);
}

template <int ROWS>
__device__ inline void finish_rows(const Tile<ROWS, 576>& own) {
  const OwnBlock mine;
  __syncwarp();
  // A row's four lanes have a scale each, which serves two panels.
  const float scale = __uint_as_float(load_shared_word(own.at(0, mine.row, 0) + 4 * mine.block));
  const auto for_panel = [](auto x, int panel) { return __shfl_sync(WHOLE_WARP, x, panel / 2, 4); };
  if (__all_sync(WHOLE_WARP, widens_quickly(scale))) {
    const unsigned factors = quick_factors(scale);
    mine.widen_e4m3<8>(
        own, [&](uint4 stored, int panel) { return widen_quickly(stored, for_panel(factors, panel)); });
  } else {
    mine.widen_e4m3<8, 1>(
        own, [&](uint4 stored, int panel) { return widen_e4m3(stored, for_panel(scale, panel)); });
  }
  mine.convert_bfloat16(own, 8);
}

#elif FORMAT == FP8_DS_V4
// The scales land in the first panel, and the bfloat16 values in their own.
template <int ROWS>
__device__ inline void start_rows(const Tile<ROWS, 512>& own, const RowSource& source) {
  source.copy<Format::QUANTISED>(0, own, 3);
  source.copy<128>(Format::QUANTISED, own, 7);
  const unsigned lane = thread_index() % 32, row = lane % 8, at = lane / 8 * 4;
  const char* scales =
      (const char*)__shfl_sync(WHOLE_WARP, (long long)source.scales, source.first_lane + row);
  if (at < 8) cp_async_word(own.at(0, row, 0) + at, scales ? scales + at : source.any_address, scales);
}

template <int ROWS>
__device__ inline void finish_rows(const Tile<ROWS, 512>& own) {
  const OwnBlock mine;
  __syncwarp();
  const uint2 scales = load_shared_pair(own.at(0, mine.row, 0));
  const auto scale_at = [&](int panel) { return from_e8m0(__byte_perm(scales.x, scales.y, panel)); };
  if (__all_sync(WHOLE_WARP,
                 widens_quickly(scale_at(mine.block)) && widens_quickly(scale_at(mine.block + 3)))) {
    mine.widen_e4m3<7>(
        own, [&](uint4 stored, int panel) { return widen_quickly(stored, quick_factors(scale_at(panel))); });
  } else {
    mine.widen_e4m3<7, 1>(own, [&](uint4 stored, int panel) { return widen_e4m3(stored, scale_at(panel)); });
  }
  mine.convert_bfloat16(own, 7);
}

#elif FORMAT == NVFP4_DS_MLA
// The latent lands in panels 6 and 7, and the rope part and the scales in the last.
template <int ROWS>
__device__ inline void start_rows(const Tile<ROWS, 576>& own, const RowSource& source) {
  source.copy<Format::ROW_BYTES>(0, own, 6);
}

template <int ROWS>
__device__ inline void finish_rows(const Tile<ROWS, 576>& own) {
  const OwnBlock mine;
  const auto pair_at = [&](int byte) {  // the lane's 8 bytes among the 32 from this byte of the row on
    return load_shared_pair(own.at(0, mine.row, 48 + byte / 16 + mine.block / 2) + mine.block % 2 * 8);
  };
  __syncwarp();
  const uint2 scales = pair_at(Format::scale_at(0));  // the format keeps those of a block's 8 panels together
  mine.widen_panels<8>(
      own, [&](int panel) { return pair_at(32 * panel); },
      [&](uint2 stored, int panel) {
        return widen_e2m1(stored, from_e4m3((panel < 4 ? scales.x : scales.y) >> panel % 4 * 8));
      });
  const Tile<ROWS, ROPE_DIM> rope{own.base + 8 * own.PANEL_BYTES};
  mine.widen_e4m3<1>(rope, [](uint4 stored, int) { return widen_e4m3(stored); });
}

#else
#error "this kernel does not take this cache format"
#endif

// A split as tiles of KEYS keys, for loops that can also be fed by the TmaTiles of kv/tma.cuh.
template <int KEYS>
struct RowTiles {
  const Plan& plan;
  const KvSplit& split;
  int count = ceil_div(split.end - split.begin, KEYS);

  __device__ int key(int tile) const { return split.begin + tile * KEYS; }

  // Rows outside the split are never read.
  template <int, class TileType>
  __device__ void zero_rows_outside_split(const TileType&, int, int) const {}
};
