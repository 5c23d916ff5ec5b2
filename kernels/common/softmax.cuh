// The running softmax that every kernel shares, and the exact merge of attention states built on it.
#pragma once

#include "common/vector.cuh"

constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LOWEST = -3.4028235e+38f;  // the first peak is finite, so that -inf minus it is not NaN

// A softmax's statistics: its weights add up to `sum` if a score of `peak` weighs 1. Inside the runtime they
// stand in for the LSE, peak + log(sum). With large scores that addition would round the sum away, and parts
// with different numbers of keys would then count the same.
struct alignas(8) Stats {
  float peak = LOWEST;
  float sum = 0;  // 0 if there are no keys, and NaN if the result is NaN

  __device__ float lse(float log2_base) const { return peak + __fdividef(__log2f(sum), log2_base); }

  // Callers mark an empty state with either infinity or, unless they vouch that it has keys, with NaN.
  __device__ static Stats of_lse(float lse, bool has_keys) {
    const bool is_finite = fabsf(lse) <= -LOWEST;
    return {is_finite ? lse : LOWEST, is_finite ? 1 : has_keys && lse != lse ? lse : 0};
  }
};

// A score of -inf has weight 0. A NaN score makes the sum NaN, and so the output and the LSE.
struct Softmax : Stats {
  float log2_base;  // scores are logarithms to this base

  __device__ Softmax(float log2_base = LOG2_E) : log2_base(log2_base) {}

  // Makes `score` the one that weighs 1. Returns the factor that earlier weights change by.
  __device__ float move_to(float score) {
    const float before = peak;
    peak = score;
    const float factor = weight(before);
    sum *= factor;
    return factor;
  }

  // Makes room for scores up to `score`.
  __device__ float raise(float score) { return move_to(fmaxf(peak, score)); }

  __device__ float weight(float score) const { return fast_exp2((score - peak) * log2_base); }
  __device__ float weight(const Stats& part) const { return weight(part.peak) * part.sum; }

  // Adds a score, or the Stats of many, and returns the weight.
  template <class Part>
  __device__ float add(const Part& part) {
    const float share = weight(part);
    sum += share;
    return share;
  }

  // A sink is a natural-log score with no value. It leaves an empty softmax empty.
  __device__ float add_sink(float sink) {
    if (sum == 0) return 1;
    const float score = sink * (LOG2_E / log2_base), factor = raise(score);
    add(score);
    return factor;
  }

  __device__ float normaliser() const { return sum == 0 ? 0 : __fdividef(1, sum); }
};

// The sum, or the largest, of `x` over the lanes that differ only in bits `low` up to (not with) `high`.
__device__ inline float sum_over_lanes(float x, int low, int high) {
  for (int bit = low; bit < high; bit *= 2) x += __shfl_xor_sync(WHOLE_WARP, x, bit);
  return x;
}

__device__ inline float max_over_lanes(float x, int low, int high) {
  for (int bit = low; bit < high; bit *= 2) x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, bit));
  return x;
}

// One vector of a normalised output, with its row's statistics.
struct State {
  uint4 out = {};  // left unset, it would hold its registers across any loop around it
  Stats stats;

  // If not, the state is empty or NaN, and `out` may hold anything.
  __device__ bool has_output() const { return stats.sum > 0; }

  // The output as the caller gets it.
  __device__ uint4 settled() const { return has_output() ? out : stats.sum == 0 ? splat(0) : nan_vector(); }

  __device__ static State not_a_number() { return {nan_vector(), {LOWEST, NOT_A_NUMBER}}; }
};

// Calls `use(Batch<N>())` with the smallest N of 2, 4 and 8 that holds `count`, or with MOST. Short exchanges
// are bound by how many instructions one warp runs, so idle slots of an unrolled loop are not free.
template <int N>
struct Batch {
  static constexpr int size = N;
};

template <int MOST = 8, class Use>
__device__ inline void in_batches(int count, Use use) {
  if (count <= 2 || MOST == 2) return use(Batch<2>());
  if (count <= 4 || MOST == 4) return use(Batch<4>());
  use(Batch<MOST>());
}

// Merges states, one vector wide.
struct Merger {
  Softmax softmax;
  float total[VEC] = {};

  __device__ explicit Merger(float log2_base = LOG2_E) : softmax(log2_base) {}

  __device__ void add(const float (&out)[VEC], const Stats& stats) {
    if (stats.sum == 0) return;
    const float factor = softmax.raise(stats.peak), share = softmax.add(stats);
#pragma unroll
    for (int i = 0; i < VEC; ++i) total[i] = total[i] * factor + out[i] * share;
  }

  __device__ void add(const State& state) {
    float out[VEC];
    unpack(state.out, out);
    add(out, state.stats);
  }

  template <int N>
  __device__ void add(const State (&states)[N]) {
    float peak = states[0].stats.peak;
#pragma unroll
    for (int i = 1; i < N; ++i) peak = fmaxf(peak, states[i].stats.peak);
    shrink(softmax.raise(peak));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float out[VEC];
      unpack(states[i].has_output() ? states[i].out : splat(0), out);
      const float share = softmax.add(states[i].stats);
#pragma unroll
      for (int j = 0; j < VEC; ++j) total[j] += out[j] * share;
    }
  }

  __device__ void add_sink(float sink) { shrink(softmax.add_sink(sink)); }

  __device__ void shrink(float factor) {
#pragma unroll
    for (int i = 0; i < VEC; ++i) total[i] *= factor;
  }

  // Joins the mergers of lanes that are a multiple of `apart` from each other. The whole warp must call it.
  __device__ void join_lanes(int apart) {
    if (apart == 32) return;
    shrink(softmax.raise(max_over_lanes(softmax.peak, apart, 32)));
    for (int bit = apart; bit < 32; bit *= 2) {
      softmax.sum += __shfl_xor_sync(WHOLE_WARP, softmax.sum, bit);
#pragma unroll
      for (int i = 0; i < VEC; ++i) total[i] += __shfl_xor_sync(WHOLE_WARP, total[i], bit);
    }
  }

  __device__ State result() const {
    const float normaliser = softmax.normaliser();
    float out[VEC];
#pragma unroll
    for (int i = 0; i < VEC; ++i) out[i] = total[i] * normaliser;
    return {pack(out), softmax};
  }
};
