// A bitonic sort by a block. A thread holds 4 neighbours, so that few steps go through shared memory.
#pragma once

#include "common/vector.cuh"

// Sorts the first `count` values, for which there is room up to the next power of two, and at least 128.
// The block must have passed a barrier since they were written.
__device__ inline void sort_in_shared(unsigned* values, int count) {
  const int size = max(1 << 32 - __clz(max(count, 1) - 1), 128), first = 4 * threadIdx.x;
  uint4* vectors = reinterpret_cast<uint4*>(values);
  if (first < size) {
    const uint4 given = vectors[threadIdx.x];
    unsigned x[4] = {given.x, given.y, given.z, given.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = first + i < count ? x[i] : ~0u;
    const auto order = [&](int i, int j, bool rising) {
      const unsigned low = min(x[i], x[j]), high = max(x[i], x[j]);
      x[i] = rising ? low : high, x[j] = rising ? high : low;
    };
    order(0, 1, true), order(2, 3, false);
    for (int run = 4; run <= size; run *= 2) {
      const bool rising = !(first & run);
      for (int apart = run / 8; apart; apart /= 2) {  // in threads
        const bool keeps_low = !(threadIdx.x & apart) == rising;
        const auto keep = [&](unsigned& own, unsigned other) {
          own = keeps_low ? min(own, other) : max(own, other);
        };
        if (apart < 32) {
#pragma unroll
          for (unsigned& own : x) keep(own, __shfl_xor_sync(WHOLE_WARP, own, apart));
          continue;
        }
        vectors[threadIdx.x] = {x[0], x[1], x[2], x[3]};
        named_barrier_sync(1, size / 4);
        const uint4 other = vectors[threadIdx.x ^ apart];
        named_barrier_sync(1, size / 4);
        keep(x[0], other.x), keep(x[1], other.y), keep(x[2], other.z), keep(x[3], other.w);
      }
      order(0, 2, rising), order(1, 3, rising), order(0, 1, rising), order(2, 3, rising);
    }
    vectors[threadIdx.x] = {x[0], x[1], x[2], x[3]};
  }
  __syncthreads();
}
