// Rows of 16-bit elements in shared memory, in the layout that both ldmatrix and wgmma read without
// conflicts.
#pragma once

#include "common/vector.cuh"

// Panels of 64 columns, one after the other. In a panel a row is 128 bytes, and its 8 vectors are permuted.
template <int ROWS, int DIM>
struct Tile {
  static constexpr int PANELS = ceil_div(DIM, 64);
  static constexpr int PANEL_BYTES = ROWS * 128;
  static constexpr int BYTES = PANELS * PANEL_BYTES;
  unsigned base;

  // Row `row` of those from `first` on, which is a multiple of 8.
  __device__ unsigned at(int first, unsigned row, unsigned vector) const {
    return base + first * 128 + (row * 128 + (vector % 8 ^ row % 8) * 16) + vector / 8 * PANEL_BYTES;
  }

  // A warp starts the copy of the COUNT rows from `first` on. Lane `first_lane + i` knows where row i is.
  // A null row gives zeros, as do the columns that pad DIM to a multiple of 16.
  template <int COUNT = 16>
  __device__ void fill(int first, const char* known, int first_lane, const char* any_address,
                       unsigned long long policy = l2_policy(false)) const {
    const int lane = thread_index() % 32;
#pragma unroll
    for (int pass = 0; pass < COUNT / 4; ++pass) {
      const int row = 4 * pass + lane / 8;
      const char* from = (const char*)__shfl_sync(WHOLE_WARP, (long long)known, first_lane + row);
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        const int vector = 8 * panel + lane % 8;
        const bool wanted = from && vector < DIM / 8;
        if (vector < round_up(DIM, 16) / 8)
          cp_async(at(first, row, vector), wanted ? from + 16 * vector : any_address, wanted, policy);
      }
    }
  }
};

__device__ inline void prefetch_row(const char* row, int dim) {
  for (int at = 0; row && at < dim * sizeof(Elem); at += 128) prefetch_to_l2(row + at);
}
