// The softmax on tensor-core accumulators, which mma.sync and wgmma lay out alike.
//
// A warp has 16 rows. Of each 8 columns n, a lane holds x[n][2 * half + i]: row lane / 4 + 8 * half, column
// 8 * n + lane % 4 * 2 + i.
#pragma once

#include "common/scores.cuh"

// The rows' softmaxes work on raw dot products, unless BIASED. Their weights will be rounded to `Weight`.
template <class Weight = Elem>
struct FragmentRows {
  // A peak lags behind the scores, so that outputs seldom need rescaling. In base 2, a score at the peak
  // weighs 2**LIFT, and the peak moves when the best of some new keys lies over RISE above it. With float16
  // it also moves when that lies over FALL below it, or all keys after a dominant one would round to 0.
  // e4m3 has no range to spare, so there the peak always moves to the best of the new keys.
  static constexpr bool ALWAYS_MOVES = sizeof(Weight) == 1, FOLLOWS = ALWAYS_MOVES || IS_HALF<Weight>;
  static constexpr float LIFT = ALWAYS_MOVES ? 8 : FOLLOWS ? 7 : 0, RISE = FOLLOWS ? 8 : 12, FALL = 15;
  static constexpr float MOST_SUM = 48;  // in base 2: where the peak stops falling, so that nothing overflows
  // A weight is exp2(dot * unit + offset) in one FMA. Past this size the offset's own rounding would show.
  static constexpr float HUGE_OFFSET = 4096;

  struct RowNumber {
    int first_row;
    __device__ int operator()(int half) const { return first_row + 8 * half + thread_index() % 32 / 4; }
  };

  ScoreRule<2, RowNumber> rule;
  Softmax softmax[2];
  bool has_huge = true;  // whether any row of the warp has a huge offset, as they all have at first

  __device__ FragmentRows(const Plan& plan, const Scoring& scoring, const KvSplit& split, int first_row)
      : rule(plan, scoring, split, {first_row}) {
    softmax[0].log2_base = softmax[1].log2_base = LOG2_E * to_score(scoring);
  }

  // Turns the dot products with 8 * N keys, from local key `key` on, into their weights. Returns what each
  // half's earlier output must be multiplied by.
  template <int N>
  __device__ float2 weigh(float (&dots)[N][4], int key, const Plan& plan, const Scoring& scoring) {
    float2 factor = {1, 1};
    weigh(dots, key, plan, scoring, [&](float2 by) { factor = by; });
    return factor;
  }

  // The same, but it calls `rescale(factor)`, and only if a peak has moved. No branch then parts the weights
  // from the products that follow, so the compiler can overlap them.
  template <int N, class Rescale>
  __device__ void weigh(float (&dots)[N][4], int key, const Plan& plan, const Scoring& scoring,
                        Rescale rescale) {
    const int own_key = key + threadIdx.x % 4 * 2;
    const auto at = [&](int half, int j) -> float& { return dots[j / 2][2 * half + j % 2]; };
    if (BIASED) rule.template score<2 * N>(plan, scoring, own_key, at);
    rule.template mask<2 * N>(plan, scoring, own_key, at);

    const auto each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 4 * N; ++i) visit(dots[i / 4][i % 4], i % 4 / 2);
    };
    float best[2] = {NEGATIVE_INFINITY, NEGATIVE_INFINITY};
    each([&](float& x, int half) { best[half] = fmaxf(best[half], x); });

    float offsets[2] = {offset(0), offset(1)};
    if (ALWAYS_MOVES ||
        has_huge | strays(fmaf(best[0], unit(), offsets[0]), fmaf(best[1], unit(), offsets[1]))) {
      rescale(float2{move(0, best[0]), move(1, best[1])});
      offsets[0] = offset(0), offsets[1] = offset(1);
      has_huge = __any_sync(WHOLE_WARP, is_huge(0) | is_huge(1));
      if (has_huge) {  // subtracting first is exact, but slower
        each([&](float& x, int half) { x -= softmax[half].peak; });
        offsets[0] = offsets[1] = LIFT;
      }
    }

    float sums[2] = {-0.f, -0.f};  // faint weights, added one by one to a large sum, would all be lost
    each([&](float& x, int half) { sums[half] += x = fast_exp2(fmaf(x, unit(), offsets[half])); });
    softmax[0].sum += sums[0], softmax[1].sum += sums[1];
  }

  // Each lane has summed only its own columns. Call this once, after the last keys.
  __device__ void join_sums() {
#pragma unroll
    for (int half = 0; half < 2; ++half) softmax[half].sum = sum_over_lanes(softmax[half].sum, 1, 4);
  }

  __device__ float normaliser(int half, const Scoring& scoring) const {
    return softmax[half].normaliser() * scoring.value_scale;
  }

  // In natural log.
  __device__ Stats stats(int half, const Scoring& scoring) const {
    return {softmax[half].peak * to_score(scoring), softmax[half].sum * (1.f / (1 << int(LIFT)))};
  }

 private:
  __device__ static float to_score(const Scoring& scoring) { return BIASED ? 1 : scoring.scale; }
  __device__ float unit() const { return softmax[0].log2_base; }
  __device__ float offset(int half) const { return fmaf(softmax[half].peak, -unit(), LIFT); }
  __device__ bool is_huge(int half) const { return fabsf(offset(half)) > HUGE_OFFSET; }

  // Whether any row of the warp needs another peak, given the exponents of this lane's best weights.
  __device__ static bool strays(float first, float second) {
    const auto all_rows_reach = [](float exponent) {
      const unsigned lanes = __ballot_sync(WHOLE_WARP, exponent >= LIFT - FALL);
      return ((lanes & 0x77777777) + 0x77777777 | lanes | 0x77777777) == WHOLE_WARP;  // a bit in every four
    };
    const bool rises = __any_sync(WHOLE_WARP, fmaxf(first, second) > LIFT + RISE);
    return FOLLOWS ? rises | !all_rows_reach(first) | !all_rows_reach(second) : rises;
  }

  __device__ float move(int half, float best) {
    Softmax& own = softmax[half];
    best = max_over_lanes(best, 1, 4);
    if (!FOLLOWS) return own.raise(best);
    // A huge peak stays on a key's score, so that equal keys in other splits get the same one.
    const float room = __fdividef(MOST_SUM - __log2f(sum_over_lanes(own.sum, 1, 4)), unit());
    return own.move_to(fmaxf(fmaxf(best, LOWEST), is_huge(half) ? own.peak : own.peak - room));
  }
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
