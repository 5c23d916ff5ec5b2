// Reads this rank's partial results and reduces their splits.
//
// Defines: SPLITS, 1 for the results of our attention kernels and 0 for a caller's single state.
#pragma once

#include "common/softmax.cuh"
#include "common/status.cuh"
#include "exchange/parcel.cuh"

struct Partials {
  const View<Elem, 3>& out;  // the first split
  const View<float, 2>& lse;
  const View<int, 1>& local_lens;  // without SPLITS; may be absent
  const Elem* extra_out;           // with SPLITS, as is the rest
  const float* extra_lse;
  const Plan& plan;
  const Rows& rows;

  // Calls `emit(message, spot, state)` once for each vector of this parcel of each message. Warps divide
  // the vectors and then the messages; `split_lanes` lanes share the splits of a vector.
  template <class Emit>
  __device__ void reduce(const Parcels& parcels, unsigned parcel, Emit emit) const {
    constexpr int BATCH = SPLITS ? 2 : 8;  // messages in flight
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int columns = SPLITS ? 32 / parcels.split_lanes : 32;
    const int column_warps = parcels.vectors / columns, step = WARPS / column_warps;
    const Spot spot(parcels, parcel, warp % column_warps * columns + lane % columns);

    for (int first = warp / column_warps; first < parcels.messages; first += BATCH * step) {
      State states[BATCH];
      int2 splits[BATCH] = {};
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int message = first + i * step, head = message * parcels.heads + spot.head;
        if (message >= parcels.messages || !spot.exists) continue;
        states[i] = {row_of(out, parcels.dim, spot.token, head).load(spot.column), lse(spot.token, head)};
        if (SPLITS) splits[i] = splits_of(spot.token, head);
      }
      const Kind kind = spot.exists ? kind_of(spot.token) : EMPTY;
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int message = first + i * step;
        if (message >= parcels.messages) break;
        State state = states[i];
        if (kind == EMPTY || kind == UNFIT) {
          state.lse = kind == EMPTY ? NEGATIVE_INFINITY : NOT_A_NUMBER;
          splits[i].y = 1;
        } else if (!SPLITS) {
          state.lse = incoming_lse(state.lse, kind == HAS_KEYS);
        }
        if (SPLITS && __any_sync(WHOLE_WARP, splits[i].y > 1))
          state = fold(state, splits[i], parcels, spot.column, lane / columns);
        if (spot.exists && lane < columns) emit(message, spot, state);
      }
    }
  }

 private:
  enum Kind { EMPTY, UNKNOWN, HAS_KEYS, UNFIT };

  __device__ Kind kind_of(int token) const {
    if (!SPLITS) return !local_lens.data ? UNKNOWN : local_lens(token) > 0 ? HAS_KEYS : EMPTY;
    const int planned = *plan.tokens;
    if (planned <= rows.batch) return rows.first + token < planned ? HAS_KEYS : EMPTY;
    report(plan.status, TOO_FEW_ROWS);
    return UNFIT;
  }

  // (The extra row of the second split, the number of splits). Stale for a padding row.
  __device__ int2 splits_of(int token, int head) const {
    const int groups = plan.heads / plan.unit_heads, row = rows.first + token;
    const int2 entry = reinterpret_cast<const int2*>(plan.splits)[row * groups + head / plan.unit_heads];
    return {entry.x + head % plan.unit_heads, entry.y};
  }

  // The order is fixed by the shape alone, so the same input gives the same bits.
  __device__ State fold(const State& first, int2 splits, const Parcels& parcels, int column, int share) const {
    constexpr int BATCH = 8;
    const int lanes = parcels.split_lanes;
    Blend blend;
    if (share == 0) blend.add(first);
    for (int from = share; from < splits.y - 1; from += BATCH * lanes) {
      State states[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int split = from + i * lanes, row = splits.x + split * plan.unit_rows;
        states[i].lse = NEGATIVE_INFINITY;
        if (split < splits.y - 1) states[i] = {dense_row(extra_out, parcels.dim, row).load(column), extra_lse[row]};
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) blend.add(states[i]);
    }
    blend.join_lanes(32 / lanes);
    return blend.result();
  }
};

// Writes one vector of a final result. Either view may be absent.
__device__ inline void deliver(const State& state, const Spot& spot, int dim, const View<Elem, 3>& out,
                               const View<float, 2>& lse) {
  if (out.data) row_of(out, dim, spot.token, spot.head).store(spot.column, state.settled());
  if (lse.data && spot.column == 0) lse(spot.token, spot.head) = state.lse;
}
