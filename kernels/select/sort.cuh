// Sorts distinct numbers without comparing them: a number's place is how many bits of a bitmap lie before its
// own.
//
// A bitmap of all positions would not fit. So the first has a bit for each value of the numbers' 17 highest
// bits, and each further one has a word for every bit that the last one has set, and tells 5 more bits apart.
#pragma once

#include "select/radix.cuh"

static_assert(MAX_TOPK == 4 * THREADS, "a thread has a vector of the bitmap");

// The block calls it after a barrier, with `count` numbers below 2**31 in room for MAX_TOPK.
__device__ inline void sort_in_shared(unsigned* values, int count) {
  __shared__ alignas(8) unsigned short before[MAX_TOPK];  // each word
  unsigned own[4], places[4], all = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    all |= own[i] = threadIdx.x + i * THREADS < count ? values[threadIdx.x + i * THREADS] : 0;
  const auto each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (threadIdx.x + i * THREADS < count) visit(own[i], places[i]);
  };
  int shift = 0;
  while (__syncthreads_or(all >> shift >= 32 * MAX_TOPK)) shift += 5;
  each([&](unsigned value, unsigned& word) { word = value >> shift >> 5; });
  for (; shift >= 0; shift -= 5) {
    uint4& words = reinterpret_cast<uint4*>(values)[threadIdx.x];
    words = {};
    __syncthreads();
    each([&](unsigned value, unsigned word) { atomicOr(values + word, 1u << (value >> shift) % 32); });
    __syncthreads();
    const uint4 bits = words;
    const int one = __popc(bits.x), two = one + __popc(bits.y), three = two + __popc(bits.z);
    int total = 0;
    const unsigned first = sum_before(three + __popc(bits.w), total) * 0x10001;
    reinterpret_cast<uint2*>(before)[threadIdx.x] = {first + (one << 16), first + two + (three << 16)};
    __syncthreads();
    each([&](unsigned value, unsigned& word) {
      word = before[word] + __popc(values[word] & (1u << (value >> shift) % 32) - 1);
    });
    __syncthreads();
  }
  each([&](unsigned value, unsigned place) { values[place] = value; });
  __syncthreads();
}
