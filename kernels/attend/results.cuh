// Where a KV split's results go.
//
// A work tile's first split goes to the dense [tokens, heads] rows. Each CTA but the first may continue one
// work tile, and has a column of the [work rows, CTAs - 1] extra rows for that, so that the splits of a row
// lie side by side. The output of a tile with no other split goes to the outbox, if there is one.
#pragma once

#include "common/work.cuh"
#include "exchange/outbox.cuh"

struct SplitResults {
  static constexpr int ROW_VECTORS = ceil_div(V_DIM, VEC);
  const Results& results;
  const Plan& plan;
  const KvSplit& split;
  bool is_sent = split.is_whole && is_open(results.outbox, plan);

  // A vector of a row. Those after it follow, up to the next multiple of OUTBOX_PIECE.
  __device__ uint4* out(int row, int vector) const {
    if (is_sent)
      return place_in<ROW_VECTORS>(results.outbox, split.token_of(plan, row), split.head_of(plan, row),
                                   vector);
    Elem* rows = split.continues ? results.extra_out : results.out;
    return reinterpret_cast<uint4*>(rows) + (1ll * index(row) * ROW_VECTORS + vector);
  }

  __device__ Stats& stats(int row) const {
    return (split.continues ? results.extra_stats : results.stats)[index(row)];
  }

  __device__ int index(int row) const {
    if (split.continues) return row * (plan.ctas - 1) + cta_number() - 1;
    return split.token_of(plan, row) * plan.heads + split.head_of(plan, row);
  }
};
