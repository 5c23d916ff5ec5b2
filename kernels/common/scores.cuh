// The one mask and the one score rule. Both are defined on global positions.
//
// Defines: BIASED, 0 if a score is just the dot product times a scale above 0.
#pragma once

#include "common/work.cuh"

// What one query row makes of the keys of a split.
struct RowScores {
  int begin, end;  // the local keys that it sees
  int position;
  float slope;
  const int2* picks;

  RowScores() = default;

  __device__ RowScores(const Plan& plan, const Scoring& scoring, const KvSplit& split, int row)
      : position(split.position + row / plan.work_heads), picks(split.picks) {
    begin =
        SPARSE ? split.begin : max(split.begin, local_length(plan, max(position + 1, 0) - scoring.window));
    end = SPARSE ? split.end : min(split.end, local_length(plan, position + 1));
    slope = BIASED && scoring.slopes ? scoring.slopes[split.head_of(plan, row)] : 0;
  }

  // The key's global position less the query's.
  __device__ int distance(const Plan& plan, int key) const {
    if (SPARSE) key = key < end ? picks[key].y : 0;
    return (key / plan.interleave * (plan.ranks - 1) + plan.rank) * plan.interleave.value + key - position;
  }

  __device__ float masked(float score, int key) const {
    return key >= begin && key < end ? score : NEGATIVE_INFINITY;
  }
};

// Turns dot products into scores. `each(visit)` calls `visit(x, row, key)` for all that this thread holds, so
// that the rule's branches are taken once for them all. No key is before `first_key`.
template <class Each>
__device__ inline void to_scores(const Plan& plan, const Scoring& scoring, const RowScores* rules,
                                 int first_key, Each each) {
  if (BIASED && scoring.softcap) {
    each([&](float& x, int, int) {
      x *= scoring.scale_over_softcap;
      x = scoring.softcap * (sizeof(Elem) == 2 ? fast_tanh(x) : tanhf(x));
    });
  } else {
    each([&](float& x, int, int) { x *= scoring.scale; });
  }
  if (!BIASED || !scoring.slopes) return;
  if (SPARSE || plan.interleave.value > 1)
    return each([&](float& x, int row, int key) { x += rules[row].slope * rules[row].distance(plan, key); });
  each([&](float& x, int row, int key) {  // the keys are evenly spaced
    x += rules[row].slope * fmaf(key - first_key, plan.ranks, rules[row].distance(plan, first_key));
  });
}
