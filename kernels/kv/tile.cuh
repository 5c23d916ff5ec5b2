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
    // A short split takes as long as its instructions do, so all that the copies share is worked out once.
    const unsigned lane = thread_index() % 32, own_row = lane / 8, own_vector = lane % 8;
    const unsigned present = __ballot_sync(WHOLE_WARP, known != nullptr) >> first_lane + own_row;
    const long long readable = (long long)(known ? known : any_address);
    const unsigned to[2] = {at(first, own_row, own_vector), at(first, own_row, own_vector ^ 4)};
#pragma unroll
    for (int row = 0; row < COUNT; row += 4) {
      const uint4* from =
          (const uint4*)__shfl_sync(WHOLE_WARP, readable, first_lane + own_row + row) + own_vector;
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel)
        if (const unsigned vector = 8 * panel + own_vector; vector < round_up(DIM, 16) / 8)
          cp_async(to[row / 4 % 2] + 128 * row + panel * PANEL_BYTES, from + 8 * panel,
                   present >> row & 1 && vector < DIM / 8, policy);
    }
  }
};

__device__ inline void prefetch_row(const char* row, int dim) {
  for (int at = 0; row && at < dim * sizeof(Elem); at += 128) prefetch_to_l2(row + at);
}
