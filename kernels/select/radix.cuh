// A radix select: which of a tile's keys are the k highest. A block holds the tile in registers.
//
// A pass counts the keys by their next 8 bits, among those that match the bits found so far, and so finds
// 8 more bits of the threshold. If several ranks add their counts up, they find the threshold of all their
// keys without moving any.
#pragma once

#include "common/scan.cuh"

constexpr int THREADS = 1024, WARPS = THREADS / 32, OWN_KEYS = TOPK_TILE / THREADS;
constexpr int PASSES = 4, BINS = 256;
static_assert(PASSES * BINS == THREADS, "a thread clears one count");
static_assert(OWN_KEYS == 16, "a lane takes half of a ballot");

// The keys from `least` on are the winners. If `is_tied` they are too many, since some equal it.
struct Threshold {
  unsigned least;
  bool is_tied;
};

// The highest digit that, with those above it, has `wanted` keys, and how many it must itself give. That is 0
// if it gives all that it has. A whole warp calls this, and one lane writes.
__device__ inline void find_digit(const int* counts, int wanted, int2& found) {
  const int lane = threadIdx.x % 32, lowest = BINS - 8 * (lane + 1);
  int own[8], sum = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) sum += own[i] = counts[lowest + i];
  int above = sum_through_lane(sum) - sum;
  if (lane == 31 && above + sum < wanted) found = {0, 0};
  if (above >= wanted || above + sum < wanted) return;
  int2 digit;
#pragma unroll
  for (int i = 7; i >= 0; above += own[i--])
    if (above < wanted) digit = {lowest + i, wanted - above < own[i] ? wanted - above : 0};
  found = digit;
}

// A key of 0 stands for none, and never wins.
struct KeyTile {
  unsigned keys[OWN_KEYS];
  int count;

  // Where this thread's first key is in the tile. The others follow 32 apart, so a warp reads side by side.
  __device__ static int first_index() {
    const unsigned thread = thread_index();
    return thread / 32 * 32 * OWN_KEYS + thread % 32;
  }

  // `add_up(counts)` may replace this block's counts by the sums over several.
  template <class AddUp>
  __device__ Threshold threshold(int wanted, AddUp add_up) const {
    __shared__ alignas(16) int counts[PASSES][BINS + 4];  // keys that do not match go to a spare bin
    __shared__ int2 found;
    counts[threadIdx.x / BINS][threadIdx.x % BINS] = 0;
    __syncthreads();
    unsigned prefix = 0;
#pragma unroll 1
    for (int pass = 0; pass < PASSES && wanted; ++pass) {
      const int shift = 24 - 8 * pass;
      if (first_index() < count) {
#pragma unroll
        for (const unsigned key : keys) atomicAdd(&counts[pass][min(key - prefix >> shift, BINS)], 1);
      }
      __syncthreads();
      add_up(counts[pass]);
      if (threadIdx.x < 32) find_digit(counts[pass], wanted, found);
      __syncthreads();
      prefix |= unsigned(found.x) << shift, wanted = found.y;
    }
    return {max(prefix, 1), prefix && wanted};
  }

  // Lists the indices of the keys from `least` on, in order, and returns how many they are. Only after a
  // failed exchange can they be more than `most`, and then there are none.
  __device__ int compact(unsigned least, int most, int* winners) const {
    // The ballots hand each thread the verdicts on 16 keys in a row.
    __shared__ alignas(16) unsigned ballots[WARPS][OWN_KEYS];
    unsigned found[OWN_KEYS];
#pragma unroll
    for (int j = 0; j < OWN_KEYS; ++j) found[j] = __ballot_sync(WHOLE_WARP, keys[j] >= least);
#pragma unroll
    for (int j = 0; j < OWN_KEYS; ++j)
      if (threadIdx.x % 32 == 0) ballots[threadIdx.x / 32][j] = found[j];
    __syncwarp();
    unsigned wins = reinterpret_cast<const unsigned short*>(ballots)[threadIdx.x];
    int total = 0;
    const int own = __popc(wins), end = sum_before(own, total) + own;
    if (total > most) return 0;
#pragma unroll 1
    for (int* to = winners + end; wins;) {
      const int last = 31 - __clz(wins);
      *--to = OWN_KEYS * threadIdx.x + last, wins ^= 1 << last;
    }
    __syncthreads();
    return total;
  }
};
