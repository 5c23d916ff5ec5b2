// Hands buffers in shared memory from the warps that fill them to those that read them, and back.
#pragma once

#include "common/hopper.cuh"

// Buffers that tiles pass through in turn, across pieces. `use` counts the tiles that have gone before.
template <int SIZE>
struct Ring {
  Barrier filled[SIZE], emptied[SIZE];

  __device__ void init(int writing_warps, int reading_warps) {
    for (int i = 0; i < SIZE; ++i) filled[i].init(writing_warps), emptied[i].init(CLUSTER * reading_warps);
  }

  // For the writer: waits for the buffer, and gives the barrier that its copies are to signal.
  __device__ Barrier& claim(unsigned use) {
    emptied[use % SIZE].wait(use / SIZE + 1);
    return filled[use % SIZE];
  }

  __device__ void await(unsigned use) const { filled[use % SIZE].wait(use / SIZE); }

  __device__ void release(unsigned use) {
    __syncwarp();
    if (CLUSTER == 1) return emptied[use % SIZE].arrive(threadIdx.x % 32 == 0);
    if (threadIdx.x % 32 < CLUSTER) emptied[use % SIZE].arrive_in(threadIdx.x % 32);
  }
};
