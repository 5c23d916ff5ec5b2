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

// Each thread finds one key of every tile, and its warp copies those 32. AHEAD tiles are on their way.
template <int AHEAD>
struct KeyPipeline {
  KeyRow* stages;
  PagedRows paged;
  bool aligned;
  int2 next = find(0);  // this thread's key of the next tile to copy

  __device__ KeyRow* stage(int tile) const { return stages + unsigned(tile) % STAGES * THREADS; }
  __device__ int first_key(int tile) const { return paged.split.begin + tile * THREADS; }
  __device__ int2 find(int tile) const { return paged.find(first_key(tile) + threadIdx.x); }

  // Call it after pdl_wait(). The page ids of the first tile are asked for before, on construction.
  __device__ void start() {
#pragma unroll 1
    for (int tile = 0; tile < AHEAD; ++tile) copy(tile);
  }

  // Waits for this warp's keys of a tile.
  __device__ void wait(int tile) const {
    cp_async_wait<AHEAD - 1>();
    __syncwarp();
    stage(tile)[threadIdx.x].make_scale_positive();
    __syncwarp();
  }

  __device__ void copy(int tile) {
    const unsigned long long policy = l2_policy(paged.split.reads_keys_alone(paged.plan));
    if (first_key(tile) < paged.split.end && paged.cache.pages)
      stage(tile)[threadIdx.x / 32 * 32].fill(key_at(paged, next), aligned, paged.cache.k.data, policy);
    cp_async_commit();
    next = find(tile + 1);
  }
};
