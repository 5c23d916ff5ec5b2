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

  __device__ float score(const Plan& plan, const Scoring& scoring, float dot, int key) const {
    float score = dot * scoring.scale;
    if (!BIASED) return score;
    if (scoring.softcap) score = scoring.softcap * tanhf(score / scoring.softcap);
    if (scoring.slopes) {
      if (SPARSE) key = key < end ? picks[key].y : 0;
      const int run = key / plan.interleave;
      score += slope * ((run * (plan.ranks - 1) + plan.rank) * plan.interleave + key - position);
    }
    return score;
  }

  __device__ float masked(float score, int key) const {
    return key >= begin && key < end ? score : NEGATIVE_INFINITY;
  }
};
