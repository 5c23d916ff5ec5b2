// Prefix sums over a block, and the search that undoes them.
#pragma once

#include "common/ptx.cuh"

// The sum of `x` over a warp's lanes up to this one.
template <class T>
__device__ inline T sum_through_lane(T x) {
  for (int step = 1; step < 32; step *= 2) {
    const T earlier = __shfl_up_sync(WHOLE_WARP, x, step);
    if (threadIdx.x % 32 >= step) x += earlier;
  }
  return x;
}

template <class T>
__device__ inline T sum_of_warp(T x) {
  for (int bit = 1; bit < 32; bit *= 2) x += __shfl_xor_sync(WHOLE_WARP, x, bit);
  return x;
}

#if __CUDA_ARCH__ >= 800
__device__ inline int sum_of_warp(int x) { return __reduce_add_sync(WHOLE_WARP, x); }
#endif

// The sum of `x` over the threads before this one, on top of `total`, which then grows by the whole block's.
// Every thread must call it.
template <class T>
__device__ inline T sum_before(T x, T& total) {
  __shared__ T of_warp[32];
  const T in_warp = sum_through_lane(x);
  __syncthreads();  // the call before has been read
  if (threadIdx.x % 32 == 31) of_warp[threadIdx.x / 32] = in_warp;
  __syncthreads();
  const T own = threadIdx.x % 32 < blockDim.x / 32 ? of_warp[threadIdx.x % 32] : 0;
  const T before = total + sum_of_warp(threadIdx.x % 32 < threadIdx.x / 32 ? own : 0) + in_warp - x;
  total += sum_of_warp(own);
  return before;
}

// The first of `count` sorted values that is above `x`, or `count`.
template <class T, class X>
__device__ inline int first_above(const T* values, int count, X x) {
  int low = 0;
  while (low < count) {
    const int middle = low + (count - low) / 2;
    if (values[middle] > x)
      count = middle;
    else
      low = middle + 1;
  }
  return low;
}
