// The one form that every mask takes: for each query, a range and a word of holes in it. dcp_cupy/_masks.py
// says how causal attention, windows, key ranges and trees come to that.
#pragma once

#include "common/args.cuh"
#include "common/status.cuh"

// It sees [begin, end), but not `end - 1 - i` if bit i of `holes` is set.
struct alignas(16) Mask {
  int begin, end;
  unsigned long long holes;

  __device__ bool sees(int at) const {
    return at >= begin && at < end && !(end - at <= MAX_TREE && holes >> end - 1 - at & 1);
  }

  // How many keys lie from the first hole on.
  __device__ int span() const { return MAX_TREE - __clzll(holes); }

  // How many holes are among the last `count`.
  __device__ int holes_in_last(int count) const {
    return count > 0 ? __popcll(holes << max(MAX_TREE - count, 0)) : 0;
  }

  // Calls `visit(at)` for each hole.
  template <class Visit>
  __device__ void for_each_hole(Visit visit) const {
#pragma unroll 1
    for (unsigned long long left = holes; left; left &= left - 1) visit(end - __ffsll(left));
  }
};

// A query token, as plan/schedule.cu leaves it in the plan.
struct Query {
  Mask keys;       // over this rank's local indices
  Mask positions;  // the same over global positions
  int position;
  int table;  // where its request's page ids start; -1 for padding
};

static_assert(MAX_TREE == 64 && sizeof(Mask) == 4 * MASK_WORDS && sizeof(Query) == 4 * QUERY_WORDS,
              "the host allocates these");

__device__ inline Query& query_of(const Plan& plan, int row) {
  return reinterpret_cast<Query*>(plan.queries)[row];
}

// Whether an array of `rows` rows has a planned one at `row`. If it is too short, all its rows are padding.
__device__ inline bool is_planned(const Plan& plan, int planned, int row, int rows) {
  if (planned > rows) report(plan.status, TOO_FEW_ROWS);
  return row < planned && planned <= rows;
}

// The query in a row of a batch of `rows` rows. Padding sees nothing.
__device__ inline Query query_in(const Plan& plan, int row, int rows) {
  const Query query = query_of(plan, min(row, rows - 1));
  return is_planned(plan, *plan.tokens, row, rows) ? query : Query{{}, {}, 0, -1};
}
