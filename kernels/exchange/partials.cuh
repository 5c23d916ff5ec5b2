// Reads this rank's partial results and reduces their splits.
//
// Defines: SPLITS, 1 for the results of our attention kernels and 0 for a caller's single state;
// MOST_STATES, the most ranks or messages whose states a thread holds at once.
#pragma once

#include "common/softmax.cuh"
#include "common/status.cuh"
#include "exchange/parcel.cuh"

// That a thread holds at once. A GPU has a few more processors than a power of two, and so a lone request a
// few more splits.
constexpr int MOST_SPLITS = 9;

// Which vector of a parcel a thread reads, and of which messages. Warps divide the vectors and then the
// messages. With splits, several lanes share each vector.
struct Portion {
  int index, split, first_message, message_step;

  __device__ explicit Portion(const Parcels& parcels) {
    const int thread = thread_index(), warp = thread / 32, lane = thread % 32;
    const int log2_columns = SPLITS ? 5 - parcels.log2_lanes : 5,
              log2_warps = parcels.log2_vectors - log2_columns;
    split = lane >> log2_columns;
    first_message = warp >> log2_warps;
    message_step = WARPS >> log2_warps;
    index = (warp - (first_message << log2_warps) << log2_columns) + lane - (split << log2_columns);
  }
};

struct Partials {
  const View<Elem, 3>& out;  // the first split
  const View<float, 2>& lse;
  const View<int, 1>& local_lens;  // without SPLITS; may be absent
  const Elem* extra_out;           // with SPLITS, as is the rest
  const float* extra_lse;
  const Plan& plan;
  const Rows& rows;
  bool in_place = false;  // whether a first split that is the only one already lies where it is wanted

  // Calls `emit(message, spot, state)` once for each vector of this parcel of each message. Every thread
  // calls `start()`, maybe again, before it reads a result: what comes before overlaps the kernel ahead.
  // ONCE promises that there are splits, and no more messages than the warps have room for.
  template <bool ONCE = false, class Start, class Emit>
  __device__ void reduce(const Parcels& parcels, unsigned parcel, Start start, Emit emit) const {
    const Portion portion(parcels);
    Spot spot(parcels, parcel, portion.index);
    Splits next = SPLITS ? locate(parcels, spot, portion.first_message) : Splits{};
    const bool folds = SPLITS && (ONCE || !is_whole(parcels, spot, portion));
    const bool is_padding = SPLITS && rows.first + spot.token >= *plan.tokens;
    if (folds) {
      // A warp moves on to another run with each message. Runs come from tokens far apart, so a token with
      // many splits is shared by many blocks, and by all their warps.
      for (int message = portion.first_message, index = portion.index; message < parcels.messages;
           message += portion.message_step) {
        const Splits splits = next;
        const Spot own = spot;
        if (!ONCE && message + portion.message_step < parcels.messages) {
          index = index + (1 << parcels.log2_run) & (1 << parcels.log2_vectors) - 1;
          spot = Spot(parcels, parcel, index);
          next = locate(parcels, spot, message + portion.message_step);
        }
        const State state = fold(splits, parcels, portion.split, start);
        if (own.exists && portion.split == 0) emit(message, own, state);
        if (ONCE) break;
      }
      return start();
    }
    start();
    if (!spot.exists || (in_place && !is_padding)) return;
    const int keys = !SPLITS && local_lens.data ? max(local_lens(spot.token), 0) : -1;
    in_batches<MOST_STATES>((parcels.messages << parcels.log2_vectors) / THREADS, [&](auto batch) {
      constexpr int N = decltype(batch)::size;
      for (int first = portion.first_message; first < parcels.messages; first += N * portion.message_step) {
        State states[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const int message = first + i * portion.message_step,
                    head = message * parcels.heads.value + spot.head;
          if (message < parcels.messages)
            states[i] = {row_of(out, parcels.dim, spot.token, head).load(spot.column), lse(spot.token, head)};
        }
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (first + i * portion.message_step >= parcels.messages) break;
          if (!SPLITS) states[i].lse = keys ? incoming_lse(states[i].lse, keys > 0) : NEGATIVE_INFINITY;
          if (is_padding) states[i].lse = NEGATIVE_INFINITY;
          emit(first + i * portion.message_step, spot, states[i]);
        }
      }
    });
  }

  // Starts to fetch what `reduce` will read for a later parcel.
  __device__ void prefetch(const Parcels& parcels, unsigned parcel) const {
    const Portion portion(parcels);
    const Spot spot(parcels, parcel, portion.index);
    if (!spot.exists) return;
    for (int message = portion.first_message + portion.index % 8 * portion.message_step;
         message < parcels.messages; message += 8 * portion.message_step)
      prefetch_to_l2(out.at(spot.token, message * parcels.heads.value + spot.head, spot.column));
  }

 private:
  // The splits of one vector. A count of 0 means padding, and -1 that the plan does not fit the batch.
  struct Splits {
    int count;
    int first_row, second_row, column;
  };

  __device__ Splits locate(const Parcels& parcels, const Spot& spot, int message) const {
    if (!spot.exists || message >= parcels.messages) return {};
    const int head = message * parcels.heads.value + spot.head, row = rows.first + spot.token;
    const int planned = *plan.tokens;
    const int2 entry =
        reinterpret_cast<const int2*>(plan.splits)[(row * plan.heads + head) / plan.unit_heads];
    const int count = planned > rows.batch ? -1 : row < planned ? entry.y : 0;
    return {count, spot.token * plan.heads + head, entry.x + head % plan.unit_heads, spot.column};
  }

  // Whether none of the parcel's vectors is split. Many can then be read at once.
  __device__ bool is_whole(const Parcels& parcels, const Spot& spot, const Portion& portion) const {
    if (parcels.log2_lanes || plan.tokens[0] > rows.batch) return false;
    if (!plan.tokens[1 + rows.chunk]) return true;
    bool whole = true;
#pragma unroll 4
    for (int message = portion.first_message; message < parcels.messages; message += portion.message_step)
      whole &= locate(parcels, spot, message).count <= 1;
    return __syncthreads_and(whole);
  }

  // The order is fixed by the shape and the plan alone, so the same input gives the same bits.
  template <class Start>
  __device__ State fold(const Splits& splits, const Parcels& parcels, int own, Start start) const {
    const int lanes = 1 << parcels.log2_lanes, pitch = round_up(parcels.dim, VEC);
    const int most = 2 << __any_sync(WHOLE_WARP, splits.count > 2 * lanes) +
                              __any_sync(WHOLE_WARP, splits.count > 4 * lanes);
    Blend blend;
    in_batches<MOST_SPLITS>(most, [&](auto batch) {
      constexpr int N = decltype(batch)::size;
      const int step = lanes * plan.unit_rows;
      int from = own, row = splits.second_row + (own - 1) * plan.unit_rows;
      const Elem* first_out = own ? extra_out + row * pitch
                                  : reinterpret_cast<const Elem*>(out.data) + 1ll * splits.first_row * pitch;
      const float* first_lse =
          own ? extra_lse + row : reinterpret_cast<const float*>(lse.data) + splits.first_row;
      start();
      for (; from < splits.count; from += N * lanes) {
        State states[N];
        states[0] = {*reinterpret_cast<const uint4*>(first_out + splits.column), *first_lse};
#pragma unroll
        for (int i = 1; i < N; ++i)
          if (row += step; from + i * lanes < splits.count)
            states[i] = {*reinterpret_cast<const uint4*>(extra_out + (row * pitch + splits.column)),
                         extra_lse[row]};
        blend.add(states);
        row += step, first_out = extra_out + row * pitch, first_lse = extra_lse + row;
      }
    });
    blend.join_lanes(32 >> parcels.log2_lanes);
    if (splits.count >= 0) return blend.result();
    report(plan.status, TOO_FEW_ROWS);
    return {nan_vector(), NOT_A_NUMBER};
  }
};

// Writes one vector of a final result. Either view may be absent.
__device__ inline void deliver(const State& state, const Spot& spot, int dim, const View<Elem, 3>& out,
                               const View<float, 2>& lse) {
  if (out.data) row_of(out, dim, spot.token, spot.head).store(spot.column, state.settled());
  if (lse.data && spot.column == 0) lse(spot.token, spot.head) = state.lse;
}
