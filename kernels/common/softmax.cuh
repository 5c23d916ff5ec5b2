// The running softmax that every kernel shares, and the exact merge of attention states built on it.
#pragma once

#include "common/vector.cuh"

constexpr float LOG2_E = 1.4426950408889634f;

// A score of -inf has weight 0. A NaN score makes the sum NaN, and so the output and the LSE.
struct Softmax {
  float log2_base = LOG2_E;      // scores are logarithms to this base
  float peak = -3.4028235e+38f;  // finite, so that -inf minus it is not NaN
  float sum = 0;

  // Makes room for scores up to `score`. Returns the factor that earlier weights shrink by.
  __device__ float raise(float score) {
    const float before = peak;
    peak = fmaxf(peak, score);
    const float factor = weight(before);
    sum *= factor;
    return factor;
  }

  __device__ float weight(float score) const { return fast_exp2((score - peak) * log2_base); }

  __device__ float add(float score) {
    const float share = weight(score);
    sum += share;
    return share;
  }

  // The same for a score of `x * factor`, in one step less. The base must be 2.
  __device__ float add_product(float x, float factor) {
    const float share = fast_exp2(fmaf(x, factor, -peak));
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
  __device__ float lse() const { return peak + __fdividef(__log2f(sum), log2_base); }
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

// One vector of a normalised output, with its row's LSE. Inside the runtime an LSE of -inf means empty
// and NaN means that the result is NaN; in both cases `out` may hold anything.
struct State {
  uint4 out = {};  // left unset, it would hold its registers across any loop around it
  float lse = NEGATIVE_INFINITY;

  __device__ bool has_output() const { return lse > NEGATIVE_INFINITY; }

  // The output as the caller gets it.
  __device__ uint4 settled() const { return has_output() ? out : lse != lse ? nan_vector() : splat(0); }
};

// Callers also mark an empty state with +inf or, unless they vouch that it has keys, with NaN.
__device__ inline float incoming_lse(float lse, bool has_keys) {
  return lse == -NEGATIVE_INFINITY || (lse != lse && !has_keys) ? NEGATIVE_INFINITY : lse;
}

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

  __device__ explicit Merger(float log2_base = LOG2_E) : softmax{log2_base} {}

  __device__ void add(const float (&out)[VEC], float lse) {
    if (lse == NEGATIVE_INFINITY) return;
    const float factor = softmax.raise(lse), share = softmax.add(lse);
#pragma unroll
    for (int i = 0; i < VEC; ++i) total[i] = total[i] * factor + out[i] * share;
  }

  __device__ void add(const State& state) {
    float out[VEC];
    unpack(state.out, out);
    add(out, state.lse);
  }

  template <int N>
  __device__ void add(const State (&states)[N]) {
    float peak = states[0].lse;
#pragma unroll
    for (int i = 1; i < N; ++i) peak = fmaxf(peak, states[i].lse);
    shrink(softmax.raise(peak));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float out[VEC];
      unpack(states[i].has_output() ? states[i].out : splat(0), out);
      const float share = softmax.add(states[i].lse);
#pragma unroll
      for (int j = 0; j < VEC; ++j) total[j] += out[j] * share;
    }
  }

  __device__ void add_sink(float sink) { shrink(softmax.add_sink(sink)); }

  __device__ void shrink(float factor) {
#pragma unroll
    for (int i = 0; i < VEC; ++i) total[i] *= factor;
  }

  // Joins the mergers of the lanes that are a multiple of `apart` apart. The whole warp must call it.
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
    return {pack(out), softmax.lse()};
  }
};
