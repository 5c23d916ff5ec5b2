// The stream-K schedule as attention kernels read it: work tiles, and the KV splits of them that fall in
// a CTA's range. plan/schedule.cu makes it.
//
// Defines: SPARSE, 1 if each work tile is one token whose keys are those that select/compact.cuh picked.
#pragma once

#include "common/slots.cuh"
#include "common/softmax.cuh"

__device__ inline int2* picks_of(const Rows& rows, int row) {
  return reinterpret_cast<int2*>(rows.picks) + row * (1ll + rows.most_picks) + 1;
}

// Query rows that read the same keys: some tokens of one request, times `plan.work_heads` heads.
struct alignas(16) WorkTile {
  int table;  // where the request's page ids start
  int token;  // the first token's row in its chunk
  int rows;   // token after token, head after head
  int head;   // the first query head
  int query;  // the first token's row in the batch
  int begin;  // local keys [begin, end)
  int end;
  int kv_head;
};

// A CTA's part of the step, from one (work tile, key offset) up to another.
struct CtaRange {
  int2 from, to;
  WorkTile first;  // a copy, which saves a trip to memory as the kernel starts
};

static_assert(sizeof(WorkTile) == 4 * WORK_TILE_WORDS && sizeof(CtaRange) == 4 * CTA_RANGE_WORDS,
              "the host allocates these");

// This CTA's place in the schedule. The CTAs of a cluster get the same place on different lines, and so the
// same keys with different heads.
__device__ inline unsigned cta_number() {
  return blockIdx.x % CLUSTER * (gridDim.x / CLUSTER) + blockIdx.x / CLUSTER;
}

// A work tile, cut down to the keys that this CTA takes.
struct KvSplit : WorkTile {
  bool continues;     // whether an earlier CTA took the work tile's first keys
  bool is_whole;      // whether no other CTA takes any
  const int2* picks;  // with SPARSE, what `begin` and `end` count

  // Whether no other work tile needs these keys. One that is at most half full has all the queries of its
  // request and KV head, as in decode, and a 2-CTA cluster has all the heads of its token.
  __device__ bool reads_keys_alone(const Plan& plan) const {
    return !shares_picks(plan) && (CLUSTER > 1 || 2 * rows <= plan.work_rows);
  }

  // Keys are gathered for a chunk of queries, many of which pick the same ones.
  __device__ static bool shares_picks(const Plan& plan) { return SPARSE && !plan.table; }

  __device__ int token_of(const Plan& plan, int row) const { return token + row / plan.work_heads; }
  __device__ int head_of(const Plan& plan, int row) const { return head + row % plan.work_heads; }
};

// The queries as the all-gather leaves them: [ranks, tokens, heads per rank, width].
struct Queries {
  const View<Stored, 4>& view;
  const Divisor& heads_per_rank;

  __device__ const char* row(const Plan& plan, const KvSplit& split, int row) const {
    const int head = split.head_of(plan, row);
    return view.at(head / heads_per_rank, split.token_of(plan, row), head % heads_per_rank);
  }
};

// This CTA's splits, by the index of their work tiles: from `range.from.x` up to `stop`. It has none if the
// plan does not fit the batch, or leaves this chunk to padding.
struct CtaSplits {
  const Plan& plan;
  const Rows& rows;
  CtaRange range;
  int stop;

  __device__ CtaSplits(const Plan& plan, const Rows& rows) : plan(plan), rows(rows) {
    range = reinterpret_cast<const CtaRange*>(plan.ranges)[rows.chunk * gridDim.x + cta_number()];
    const int planned = *plan.tokens;
    stop = planned > rows.batch || planned <= rows.first ? 0 : range.to.x + (range.to.y > 0);
  }

  __device__ const WorkTile& work_tile(int index) const {
    return reinterpret_cast<const WorkTile*>(plan.work_tiles)[index];
  }

  // The part of `work`, which is work tile `index`, that falls in the range.
  __device__ KvSplit cut(const WorkTile& work, int index) const {
    const int2 from = range.from, to = range.to;
    KvSplit split{work, index == from.x && from.y > 0};
    split.is_whole = !split.continues && index != to.x;
    if (index == to.x) split.end = split.begin + to.y;
    if (index == from.x) split.begin += from.y;
    if (SPARSE) {
      // The plan could only guess how many keys this rank would hold, so its cuts are stretched to fit.
      pdl_wait_and_launch_dependents();
      split.picks = picks_of(rows, split.token);
      const int count = split.picks[-1].x;
      const auto stretch = [&](int key) {
        return min(count, round_up(int(1.f * key * count / work.end), 64));
      };
      split.begin = stretch(split.begin);
      split.end = split.end < work.end ? stretch(split.end) : count;
    }
    return split;
  }

  // Calls `attend(split, is_first)` for each.
  template <class Attend>
  __device__ void for_each(Attend attend) const {
    WorkTile work = range.first;
    for (int index = range.from.x; index < stop; ++index) {
      if (index > range.from.x) work = work_tile(index);
      const KvSplit split = cut(work, index);
      attend(split, index == range.from.x);
      work = {};  // so that it takes no registers meanwhile
    }
  }
};

template <class Attend>
__device__ inline void for_each_split(const Plan& plan, const Rows& rows, Attend attend) {
  CtaSplits(plan, rows).for_each(attend);
}
