// Reads this rank's partial results and reduces their splits.
//
// Defines: SPLITS, 1 for the results of our attention kernels and 0 for a caller's single state;
// MOST_STATES, the most ranks or messages whose states a thread holds at once.
#pragma once

#include "common/softmax.cuh"
#include "common/status.cuh"
#include "exchange/chunk.cuh"

// The most splits that a thread loads at once. A lone request has a split for each SM, and 132 of them over
// 16 lanes are just over 8 each.
constexpr int MOST_SPLITS = 9;

// Which vector of a chunk a thread reads, and of which messages. Warps divide the vectors and then the
// messages. With splits, several lanes share each vector.
struct Portion {
  int index, split, first_message, message_step;

  __device__ explicit Portion(const Chunks& chunks) {
    const int thread = thread_index(), warp = thread / 32, lane = thread % 32;
    const int log2_columns = SPLITS ? 5 - chunks.log2_lanes : 5,
              log2_warps = chunks.log2_vectors - log2_columns;
    split = lane >> log2_columns;
    first_message = warp >> log2_warps;
    message_step = WARPS >> log2_warps;
    index = (warp - (first_message << log2_warps) << log2_columns) + lane - (split << log2_columns);
  }
};

struct SplitReducer {
  const Partials& partials;
  bool are_sent = SPLITS && partials.are_sent;
  bool in_place = false;  // whether a first split that is the only one already lies where it is wanted
  int turn = 0;           // the block of heads that the first message holds; the others follow in a ring
  const Plan& plan = partials.plan;
  const Rows& rows = partials.rows;

  // Calls `emit(message, vec, state, is_sent)` once for each vector of this chunk of each message. If it
  // `is_sent`, the state has only its statistics, and a vector that does not lead its row may be skipped.
  // Every thread calls `start()`, maybe again, before it reads a result: what comes before overlaps the
  // previous kernel.
  // ONCE promises that there are splits, and no more messages than the warps have room for.
  template <bool ONCE = false, class Start, class Emit>
  __device__ void reduce(const Chunks& chunks, unsigned chunk, Start start, Emit emit) const {
    const Portion portion(chunks);
    ChunkVector vec(chunks, chunk, portion.index);
    Splits next = SPLITS ? locate(chunks, vec, portion.first_message) : Splits{};
    const bool folds = SPLITS && (ONCE || !is_whole(chunks, vec, portion));
    const bool is_padding = SPLITS && rows.first + vec.token >= *plan.tokens;
    if (folds) {
      // A warp moves on to another run with each message. Runs come from tokens far apart, so a token with
      // many splits is shared by many blocks, and by all their warps.
      for (int message = portion.first_message, index = portion.index; message < chunks.messages;
           message += portion.message_step) {
        const Splits splits = next;
        const ChunkVector own = vec;
        if (!ONCE && message + portion.message_step < chunks.messages) {
          index = index + (1 << chunks.log2_run) & (1 << chunks.log2_vectors) - 1;
          vec = ChunkVector(chunks, chunk, index);
          next = locate(chunks, vec, message + portion.message_step);
        }
        const State state = fold(splits, chunks, portion.split, start);
        if (own.exists && portion.split == 0) emit(message, own, state, is_sent(splits));
        if (ONCE) break;
      }
      return start();
    }
    start();
    if (!vec.exists || (in_place && !is_padding) || (are_sent && !vec.leads_row)) return;
    const int keys = !SPLITS && partials.local_lens.data ? max(partials.local_lens(vec.token), 0) : -1;
    in_batches<MOST_STATES>((chunks.messages << chunks.log2_vectors) / THREADS, [&](auto batch) {
      constexpr int N = decltype(batch)::size;
      for (int first = portion.first_message; first < chunks.messages; first += N * portion.message_step) {
        State states[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const int message = first + i * portion.message_step, head = head_of(chunks, vec, message);
          if (message < chunks.messages)
            states[i] = {
                are_sent ? splat(0) : row_of(partials.out, chunks.dim, vec.token, head).load(vec.column),
                SPLITS ? partials.stats[vec.token * plan.heads + head]
                       : Stats{partials.lse(vec.token, head)}};
        }
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (first + i * portion.message_step >= chunks.messages) break;
          if (!SPLITS) states[i].stats = Stats::of_lse(states[i].stats.peak, keys > 0);
          if (is_padding || !keys) states[i].stats = {};
          emit(first + i * portion.message_step, vec, states[i], are_sent && !is_padding);
        }
      }
    });
  }

  // Starts to fetch what `reduce` will read for a later chunk.
  __device__ void prefetch(const Chunks& chunks, unsigned chunk) const {
    const Portion portion(chunks);
    const ChunkVector vec(chunks, chunk, portion.index);
    if (!vec.exists) return;
    for (int message = portion.first_message + portion.index % 8 * portion.message_step;
         message < chunks.messages; message += 8 * portion.message_step)
      prefetch_to_l2(partials.out.at(vec.token, head_of(chunks, vec, message), vec.column));
  }

 private:
  // The splits of one vector. A count of 0 means padding, and -1 that the plan does not fit the batch.
  struct Splits {
    int count;
    int first_row, second_row, column;
  };

  __device__ int head_of(const Chunks& chunks, const ChunkVector& vec, int message) const {
    return (turn ? wrapped(message + turn, chunks.messages) : message) * chunks.heads.value + vec.head;
  }

  __device__ Splits locate(const Chunks& chunks, const ChunkVector& vec, int message) const {
    if (!vec.exists || message >= chunks.messages) return {};
    const int head = head_of(chunks, vec, message), row = rows.first + vec.token;
    const int planned = *plan.tokens;
    const int2 entry =
        reinterpret_cast<const int2*>(plan.splits)[(row * plan.heads + head) / plan.work_heads];
    const int count = planned > rows.batch ? -1 : row < planned ? entry.y : 0;
    return {count, vec.token * plan.heads + head, entry.x + head % plan.work_heads * (plan.ctas - 1),
            vec.column};
  }

  __device__ bool is_sent(const Splits& splits) const { return are_sent && splits.count == 1; }

  // Whether none of the chunk's vectors is split. Many can then be read at once.
  __device__ bool is_whole(const Chunks& chunks, const ChunkVector& vec, const Portion& portion) const {
    if (chunks.log2_lanes || plan.tokens[0] > rows.batch) return false;
    if (!plan.tokens[1 + rows.chunk]) return true;
    if (chunks.messages <= 2 * portion.message_step) return false;  // finding out would take longer
    bool whole = true;
#pragma unroll 4
    for (int message = portion.first_message; message < chunks.messages; message += portion.message_step)
      whole &= locate(chunks, vec, message).count <= 1;
    return __syncthreads_and(whole);
  }

  // The order is fixed by the shape and the plan alone, so the same input gives the same bits.
  template <class Start>
  __device__ State fold(const Splits& splits, const Chunks& chunks, int own, Start start) const {
    const int lanes = 1 << chunks.log2_lanes, pitch = round_up(chunks.dim, VEC);
    const int most = 2 << __any_sync(WHOLE_WARP, splits.count > 2 * lanes) +
                              __any_sync(WHOLE_WARP, splits.count > 4 * lanes);
    const Elem* extra_out = partials.extra_out;
    const Stats* extra_stats = partials.extra_stats;
    Merger merger;
    in_batches<MOST_SPLITS>(most, [&](auto batch) {
      constexpr int N = decltype(batch)::size;
      int from = own, row = splits.second_row + own - 1;
      const Elem* first_out =
          own ? extra_out + row * pitch
              : reinterpret_cast<const Elem*>(partials.out.data) + 1ll * splits.first_row * pitch;
      const Stats* first_stats = own ? extra_stats + row : partials.stats + splits.first_row;
      start();
      for (; from < splits.count; from += N * lanes) {
        State states[N];
        states[0].stats = *first_stats;
        if (!is_sent(splits)) states[0].out = *reinterpret_cast<const uint4*>(first_out + splits.column);
#pragma unroll
        for (int i = 1; i < N; ++i)
          if (row += lanes; from + i * lanes < splits.count)
            states[i] = {*reinterpret_cast<const uint4*>(extra_out + (row * pitch + splits.column)),
                         extra_stats[row]};
        merger.add(states);
        row += lanes, first_out = extra_out + row * pitch, first_stats = extra_stats + row;
      }
    });
    merger.join_lanes(32 >> chunks.log2_lanes);
    if (splits.count >= 0) return merger.result();
    report(plan.status, TOO_FEW_ROWS);
    return State::not_a_number();
  }
};

// Fetches the start of `plan.splits`, for a kernel that must read other words before it knows its entries.
__device__ inline void prefetch_splits(const Plan& plan, const Rows& rows) {
  const int groups = plan.heads / plan.work_heads, entry = rows.first * groups + 4 * threadIdx.x;
  if (entry < rows.batch * groups) prefetch_to_l1(plan.splits + 2 * entry);
}

// Writes one vector of a final result. Either view may be absent.
__device__ inline void deliver(const State& state, const ChunkVector& vec, int dim, float log2_base,
                               const View<Elem, 3>& out, const View<float, 2>& lse) {
  if (out.data) row_of(out, dim, vec.token, vec.head).store(vec.column, state.settled());
  if (lse.data && vec.column == 0) lse(vec.token, vec.head) = state.stats.lse(log2_base);
}
