// A cp.async pipeline that brings a split's keys to the scorers on tensor cores.
//
// Defines: THREADS, which are also the keys in a stage; STAGES.
//
// A key's score is the sum over heads of weight * relu(query . key). The scorers follow a stream-K schedule
// whose work tiles are up to INDEX_QUERIES queries of a request, which share every key. A row also gets
// scores for keys that only later rows see.
//
// A score's bits depend only on its query and key, and not on where the key lies. That is why every number
// of ranks selects the same positions.
#pragma once

#include "select/key_rows.cuh"

// Each lane of a team has parts of the same N sums, and gets one of them whole. The team's lanes are APART
// apart, and in each step one gives away half of what it has left.
template <int APART, int N>
__device__ inline float reduce_scatter(float (&sums)[N]) {
#pragma unroll
  for (int half = N / 2; half; half /= 2) {
    const bool keeps_upper = threadIdx.x & APART * half;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float kept = keeps_upper ? sums[half + i] : sums[i],
                  given = keeps_upper ? sums[i] : sums[half + i];
      sums[i] = kept + __shfl_xor_sync(WHOLE_WARP, given, APART * half);
    }
  }
  return sums[0];
}

// If registers or shared memory cannot hold all heads, the keys pass several times.
__device__ inline void add_score(float& total, float score, int first_group) {
  total = first_group ? total + score : score;
}

// Each thread finds one key of every tile.
struct KeyPipeline {
  KeyRow* stages;
  PagedRows paged;
  bool aligned;
  int2 next;  // this thread's key of the next tile to copy

  __device__ KeyRow* stage(int tile) const { return stages + tile % STAGES * THREADS; }
  __device__ int first_key(int tile) const { return paged.split.begin + tile * THREADS; }
  __device__ bool has(int tile) const { return first_key(tile) < paged.split.end; }

  // Only L2 may be touched before the previous kernel has ended. Copies that `first` starts land with tile 0.
  template <class First>
  __device__ void start(bool is_first, First first) {
    int2 found[STAGES];
#pragma unroll
    for (int tile = 0; tile < STAGES; ++tile) found[tile] = paged.find(first_key(tile) + threadIdx.x);
#pragma unroll
    for (int tile = 0; is_first && tile < STAGES - 1; ++tile) {
      const IndexKey key = key_at(paged, found[tile]);
      for (int at = 0; key.values && at < DIM / 16 * BLOCK_BYTES; at += 128) prefetch_to_l2(key.values + at);
      if (key.scales && threadIdx.x % 8 == 0) prefetch_to_l2(key.scales);
    }
    pdl_wait_and_launch_dependents();
    first();
#pragma unroll
    for (int tile = 0; tile < STAGES - 1; ++tile) copy(tile, found[tile]);
    next = found[STAGES - 1];
  }

  // Waits for a tile, and refills the stage of the one before it. A warp that reads only the keys that it
  // has found need not wait for the others.
  template <bool WARPS_SHARE_KEYS>
  __device__ const KeyRow* take(int tile) {
    cp_async_wait<STAGES - 2>();
    WARPS_SHARE_KEYS ? __syncthreads() : __syncwarp();
    copy(tile + STAGES - 1, next);
    next = paged.find(first_key(tile + STAGES) + threadIdx.x);
    return stage(tile);
  }

  __device__ void copy(int tile, int2 found) const {
    const unsigned long long policy = l2_policy(paged.split.reads_keys_alone(paged.plan));
    if (has(tile))
      stage(tile)[threadIdx.x / 32 * 32].fill(key_at(paged, found), aligned, paged.cache.k.data, policy);
    cp_async_commit();
  }
};
