// The one score rule, and the mask as the loops apply it.
//
// Defines: BIASED, 0 if a score is just the dot product times a scale above 0; REL_BIAS, 1 if `scoring.bias`
// is added too; HEAD_SCALES, 1 if the cache has scales for each KV head.
#pragma once

#include "common/work.cuh"

// The rule for one KV head.
__device__ inline Scoring scoring_of(Scoring scoring, const KvSplit& split) {
  if (!HEAD_SCALES) return scoring;
  const float2 own = reinterpret_cast<const float2*>(scoring.head_scales)[split.kv_head];
  scoring.scale *= own.x, scoring.value_scale = own.y;
  scoring.scale_over_softcap = fminf(fmaxf(scoring.scale_over_softcap * own.x, LOWEST), -LOWEST);
  return scoring;
}

// What the plan says of one row of a split. Rows that the work tile lacks are like its last.
struct SplitRow {
  const Query& query;
  int token, head;

  __device__ static SplitRow of(const Plan& plan, const KvSplit& split, int row) {
    row = min(row, split.rows - 1);
    return {query_of(plan, split.query + row / plan.work_heads), split.token_of(plan, row),
            split.head_of(plan, row)};
  }

  // The keys of the split that it sees, but for any holes. Picked keys have passed the mask already.
  __device__ int2 range(const KvSplit& split) const {
    if (SPARSE) return {split.begin, split.end};
    return {max(split.begin, query.keys.begin), min(split.end, query.keys.end)};
  }

  __device__ const char* bias(const Bias& bias) const {
    return bias.values.at(head / bias.heads_per_rank, token, head % bias.heads_per_rank);
  }
};

template <class T>
__device__ inline float bias_at(const Bias& bias, const char* row, int distance) {
  return float(*reinterpret_cast<const T*>(row + 1ll * distance * int(bias.values.stride[3])));
}

// The scores that a thread holds: of ROWS rows, with the keys `key + offset(j)` for j below KEYS. That is how
// a tensor core lays them out. `at(row, j)` gives each.
//
// Main loops have few registers to spare. So only what every tile needs is kept in them, and a tile at the
// edge of a mask, or within reach of the bias, reads the rest from the plan.
template <int ROWS, class RowNumber>
struct ScoreRule {
  const KvSplit& split;
  RowNumber number;                          // of each row in the split
  int plain_begin = 0, plain_end = 1 << 30;  // all rows see all keys between these
  int positions[ROWS];                       // in a tree, by depth
  float slopes[ROWS];

  __device__ ScoreRule(const Plan& plan, const Scoring& scoring, const KvSplit& split, RowNumber number)
      : split(split), number(number) {
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const SplitRow own = row(plan, r);
      const unsigned long long holes = BIASED ? own.query.positions.holes : SPARSE ? 0 : own.query.keys.holes;
      const int2 range = own.range(split);
      plain_begin = max(plain_begin, range.x);
      plain_end = min(plain_end, !holes ? range.y : SPARSE ? 0 : min(range.y, own.query.keys.end - MAX_TREE));
      if (BIASED) positions[r] = own.query.position - __popcll(holes);
      if (BIASED) slopes[r] = scoring.slopes ? scoring.slopes[own.head] : 0;
    }
  }

  // Turns dot products into scores.
  template <int KEYS, class At>
  __device__ void score(const Plan& plan, const Scoring& scoring, int key, At at) const {
    if (BIASED && scoring.softcap) {
      each<KEYS>([&](int r, int j) {
        const float x = at(r, j) * scoring.scale_over_softcap;
        at(r, j) = scoring.softcap * (sizeof(Elem) == 2 ? fast_tanh(x) : tanhf(x));
      });
    } else {
      each<KEYS>([&](int r, int j) { at(r, j) *= scoring.scale; });
    }
    if (BIASED && scoring.slopes) add_alibi<KEYS>(plan, key, at);
#pragma unroll
    for (int r = 0; r < ROWS * REL_BIAS; ++r) {
      if (!SPARSE && distance(plan, r, key + offset(KEYS - 1)) >= scoring.bias.width) continue;
      const auto in_row = [&](int j) -> float& { return at(r, j); };
      scoring.bias.is_float ? add_bias<KEYS, float>(plan, scoring.bias, r, key, in_row)
                            : add_bias<KEYS, Elem>(plan, scoring.bias, r, key, in_row);
    }
  }

  // Makes the scores of hidden keys -inf. It comes after any `score`.
  template <int KEYS, class At>
  __device__ void mask(const Plan& plan, const Scoring& scoring, int key, At at) const {
    if (key >= plain_begin && key + offset(KEYS - 1) < plain_end) return;
    const auto before = [&](int limit) {  // a bit for each of this thread's keys
      const int count = max(limit - key, 0);
      return __funnelshift_lc(~0u, 0, count / 8 * 2 + min(count % 8, 2));
    };
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const SplitRow own = row(plan, r);
      const int2 range = own.range(split);
      unsigned seen = before(range.y) & ~before(range.x);
      if (!SPARSE)
        Mask(own.query.keys).for_each_hole([&](int hole) { seen &= before(hole) | ~before(hole + 1); });
      if (BIASED && own.query.positions.holes)
        bias_ancestors<KEYS>(plan, scoring, r, key, seen, [&](int j) -> float& { return at(r, j); });
#pragma unroll
      for (int j = 0; j < KEYS; ++j) at(r, j) = seen >> j & 1 ? at(r, j) : NEGATIVE_INFINITY;
    }
  }

 private:
  __device__ static constexpr int offset(int j) { return j / 2 * 8 + j % 2; }
  __device__ SplitRow row(const Plan& plan, int r) const { return SplitRow::of(plan, split, number(r)); }

  template <int KEYS, class Visit>
  __device__ static void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < ROWS * KEYS; ++i) visit(i % ROWS, i / ROWS);
  }

  // How far a key's global position lies behind a row's.
  __device__ int distance(const Plan& plan, int r, int key) const {
    if (SPARSE) key = key < split.end ? split.picks[key].y : 0;
    return positions[r] - key -
           (key / plan.interleave * (plan.ranks - 1) + plan.rank) * plan.interleave.value;
  }

  template <int KEYS, class At>
  __device__ void add_alibi(const Plan& plan, int key, At at) const {
    if (SPARSE || plan.interleave.value > 1)
      return each<KEYS>([&](int r, int j) { at(r, j) -= slopes[r] * distance(plan, r, key + offset(j)); });
    each<KEYS>([&](int r, int j) {  // the keys are evenly spaced
      at(r, j) += slopes[r] * fmaf(offset(j), plan.ranks, -distance(plan, r, key));
    });
  }

  // It leaves out the keys after a row's first hole.
  template <int KEYS, class T, class At>
  __device__ void add_bias(const Plan& plan, const Bias& bias, int r, int key, At at) const {
    const SplitRow own = row(plan, r);
    const Mask mask = own.query.positions;
    const int least = mask.span() - __popcll(mask.holes), count = max(bias.width - least, 0);
    const char* values = own.bias(bias);
#pragma unroll
    for (int j = 0; j < KEYS; ++j)
      if (const int apart = distance(plan, r, key + offset(j)); unsigned(apart - least) < count)
        at(j) += bias_at<T>(bias, values, apart);
  }

  // In a tree, the distance to an ancestor is by depth. That differs from `distance` after the first hole.
  template <int KEYS, class At>
  __device__ void bias_ancestors(const Plan& plan, const Scoring& scoring, int r, int key, unsigned seen,
                                 At at) const {
    const SplitRow own = row(plan, r);
    const Mask mask = own.query.positions;
    const Bias& bias = scoring.bias;
#pragma unroll 1
    for (int found = 0; found < KEYS; ++found) {
      const int taken = distance(plan, r, key + offset(found)), stored = taken + __popcll(mask.holes);
      if (!(seen >> found & 1) || stored >= mask.span()) continue;
      const int depths = stored - mask.holes_in_last(stored);
      float more = slopes[r] * (taken - depths);
      if (REL_BIAS && depths < bias.width)
        more += bias.is_float ? bias_at<float>(bias, own.bias(bias), depths)
                              : bias_at<Elem>(bias, own.bias(bias), depths);
#pragma unroll
      for (int j = 0; j < KEYS; ++j) at(j) += j == found ? more : 0;
    }
  }
};
