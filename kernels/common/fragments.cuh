// The softmax on tensor-core accumulators, which mma.sync and wgmma lay out alike.
//
// A warp has 16 rows. Of each 8 columns n, a lane holds x[n][2 * half + i]: row lane / 4 + 8 * half, column
// 8 * n + lane % 4 * 2 + i.
#pragma once

#include "common/scores.cuh"

// How far, in base 2, a score may lie above its softmax's peak. Outputs then seldom need rescaling, and a
// weight still fits float16.
constexpr float SLACK = 12;

struct FragmentRows {
  RowScores rules[2];
  Softmax softmax[2] = {{1}, {1}};  // in base 2, which saves a multiplication for each score

  __device__ FragmentRows(const Plan& plan, const Scoring& scoring, const KvSplit& split, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      rules[half] = RowScores(plan, scoring, split, first_row + 8 * half + threadIdx.x % 32 / 4);
  }

  // Turns the dot products with 8 * N keys, from local key `key` on, into their weights. Returns what each
  // half's earlier output shrinks by.
  template <int N>
  __device__ float2 weigh(float (&dots)[N][4], int key, const Plan& plan, const Scoring& scoring) {
    const auto each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 4 * N; ++i)
        visit(dots[i / 4][i % 4], i % 4 / 2, key + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
    };
    const float unit = BIASED ? LOG2_E : LOG2_E * scoring.scale;
    if (BIASED) each([&](float& x, int half, int at) { x = rules[half].score(plan, scoring, x, at); });
    if (key < max(rules[0].begin, rules[1].begin) || key + 8 * N > min(rules[0].end, rules[1].end))
      each([&](float& x, int half, int at) { x = rules[half].masked(x, at); });

    float peak[2] = {NEGATIVE_INFINITY, NEGATIVE_INFINITY};
    each([&](float& x, int half, int) { peak[half] = fmaxf(peak[half], x); });
    float2 factor = {1, 1};
    if (__any_sync(WHOLE_WARP,
                   fmaxf(peak[0] * unit - softmax[0].peak, peak[1] * unit - softmax[1].peak) > SLACK))
      factor = {softmax[0].raise(max_over_lanes(peak[0], 1, 4) * unit),
                softmax[1].raise(max_over_lanes(peak[1], 1, 4) * unit)};
    each([&](float& x, int half, int) { x = softmax[half].add_product(x, unit); });
    return factor;
  }

  // Each lane has summed only its own columns. Call this once, after the last keys.
  __device__ void join_sums() {
#pragma unroll
    for (int half = 0; half < 2; ++half) softmax[half].sum = sum_over_lanes(softmax[half].sum, 1, 4);
  }

  __device__ float normaliser(int half, const Scoring& scoring) const {
    return softmax[half].normaliser() * scoring.value_scale;
  }

  __device__ float lse(int half) const { return softmax[half].lse() * (1 / LOG2_E); }
};

// Rounds weights into the left operands of N products with 16 values each.
template <class T = Elem, int N>
__device__ inline void pack_weights(const float (&weights)[2 * N][4], unsigned (&packed)[N][4]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) packed[i / 4][i % 4] = pack_word<T>(weights[i / 2] + i % 2 * 2);
}

template <int N>
__device__ inline void rescale(float (&out)[N][4], float2 factor) {
  if (!__any_sync(WHOLE_WARP, factor.x != 1 || factor.y != 1)) return;
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) out[i / 4][i % 4] *= i % 4 < 2 ? factor.x : factor.y;
}
