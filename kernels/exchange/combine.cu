// From every rank's partial results to the merged output.
//
//   reduce            this rank's splits -> a plain state
//   absorb            this rank's splits of a further cache -> the first split of the main one
//   pack_partials     this rank's splits -> a send buffer
//   unpack_partials   a receive buffer -> the merged output
//   exchange          pack and unpack in one launch, over peer memory
//   exchange_once     the same without loops, for splits so few that a thread has one vector at most
#include "exchange/receive.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, MERGE_BLOCKS_PER_SM)
    reduce(const __grid_constant__ Partials partials, Chunks chunks, float log2_base, View<float, 1> sinks,
           View<Elem, 3> out, View<float, 2> lse, Stats* out_stats) {
  const bool in_place = SPLITS && partials.out.data == out.data && !lse.data && !out_stats;
  const SplitReducer reducer{partials, false, in_place};
  reducer.reduce(chunks, blockIdx.x, pdl_wait_and_launch_dependents,
                 [&](int message, ChunkVector vec, State state, bool) {
                   vec.head += message * chunks.heads.value;
                   if (sinks.data) {
                     Merger merger(log2_base);
                     merger.add(state);
                     merger.add_sink(sinks(vec.head));
                     state = merger.result();
                   }
                   deliver(state, vec, chunks.dim, log2_base, out, lse);
                   if (out_stats && vec.column == 0)
                     out_stats[vec.token * chunks.messages * chunks.heads.value + vec.head] = state.stats;
                 });
}

// A row's vectors may be in several blocks, so its new statistics cannot take the place of the old.
extern "C" __global__ void __launch_bounds__(THREADS, MERGE_BLOCKS_PER_SM)
    absorb(const __grid_constant__ Partials partials, Chunks chunks, View<Elem, 3> out,
           const Stats* old_stats, Stats* new_stats) {
  const SplitReducer reducer{partials, false};
  if (!SPLITS) return;
  reducer.reduce(chunks, blockIdx.x, pdl_wait_and_launch_dependents,
                 [&](int message, const ChunkVector& vec, const State& state, bool) {
                   const int head = message * chunks.heads.value + vec.head,
                             row = vec.token * partials.plan.heads + head;
                   uint4& own = reinterpret_cast<uint4&>(out(vec.token, head, vec.column));
                   const State both[2] = {{own, old_stats[row]}, state};
                   Merger merger;
                   merger.add(both);
                   const State merged = merger.result();
                   own = merged.settled();
                   if (vec.column == 0) new_stats[row] = merged.stats;
                 });
}

extern "C" __global__ void __launch_bounds__(THREADS, MERGE_BLOCKS_PER_SM)
    pack_partials(const __grid_constant__ Partials partials, Chunks chunks,
                  const __grid_constant__ SymmetricBuffer buffer) {
  const SplitReducer reducer{partials};
  reducer.reduce(chunks, blockIdx.x, pdl_wait_and_launch_dependents,
                 [&](int message, const ChunkVector& vec, const State& state, bool is_sent) {
                   unsigned char* to = buffer.send + message * buffer.slot_bytes;
                   if (state.has_output() && !is_sent)
                     *reinterpret_cast<uint4*>(to + vec.vector_in_message) = state.out;
                   if (vec.column == 0) *reinterpret_cast<Stats*>(to + vec.stats_in_message) = state.stats;
                 });
}

extern "C" __global__ void __launch_bounds__(THREADS, MERGE_BLOCKS_PER_SM)
    unpack_partials(Chunks chunks, const __grid_constant__ SymmetricBuffer buffer, float log2_base,
                    View<float, 1> sinks, View<Elem, 3> out, View<float, 2> lse) {
  const ChunkVector vec(chunks, blockIdx.x, threadIdx.x);
  pdl_wait_and_launch_dependents();
  if (!vec.exists) return;
  Merger merger(log2_base);
  in_batches<MOST_STATES>(buffer.ranks, [&](auto batch) {
    constexpr int N = decltype(batch)::size;
    for (int first = 0; first < buffer.ranks; first += N) {
      State states[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const unsigned char* from = buffer.recv + (first + i) * buffer.slot_bytes;
        if (first + i < buffer.ranks)
          states[i] = {*reinterpret_cast<const uint4*>(from + vec.vector_in_message),
                       *reinterpret_cast<const Stats*>(from + vec.stats_in_message)};
      }
      merger.add(states);
    }
  });
  if (sinks.data) merger.add_sink(sinks(vec.head));
  deliver(merger.result(), vec, chunks.dim, log2_base, out, lse);
}

template <bool ONCE>
__device__ void exchange_chunks(SplitReducer reducer, const Chunks& chunks, const SymmetricBuffer& buffer,
                                float log2_base, const View<float, 1>& sinks, const View<Elem, 3>& out,
                                const View<float, 2>& lse) {
  LamportChannel channel(buffer);
  if (chunks.messages > 1) reducer.turn = channel.in_turn(0);
  channel.run<ONCE>(chunks.count, gridDim.x, [&](unsigned chunk) {
    // The statistics always go, so that every rank hears from every peer in every round.
    reducer.reduce<ONCE>(
        chunks, chunk, [&] { channel.start(); },
        [&](int message, const ChunkVector& vec, const State& state, bool is_sent) {
#pragma unroll 1
          for (int place = message; place < buffer.ranks; place += chunks.messages) {
            const int rank = channel.in_turn(place);
            if (state.has_output() && !is_sent) channel.send(rank, vec.vector_at, state.out);
            if (vec.leads_row)
              channel.send(rank, vec.stats_at, to_bits(state.stats, state.has_output() || is_sent));
          }
        });
    if (!SPLITS && chunk + gridDim.x < chunks.count) reducer.prefetch(chunks, chunk + gridDim.x);
    const Receiver receiver(chunks, chunk, buffer.ranks);
    if (receiver.in_warp) {
      Merger merger = receiver.merge(channel, log2_base);
      const bool failed = __any_sync(WHOLE_WARP, channel.failed);
      if (const ChunkVector& vec = receiver.vec; receiver.delivers()) {
        if (sinks.data) merger.add_sink(sinks(vec.head));
        deliver(failed ? State::not_a_number() : merger.result(), vec, chunks.dim, log2_base, out, lse);
      }
    }
    __syncthreads();  // a row's threads share its statistics
    receiver.reset_stats(channel);
    return true;
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, MERGE_BLOCKS_PER_SM)
    exchange(const __grid_constant__ Partials partials, const __grid_constant__ Ladder ladder,
             const __grid_constant__ SymmetricBuffer buffer, float log2_base, View<float, 1> sinks,
             View<Elem, 3> out, View<float, 2> lse) {
  if (SPLITS) prefetch_splits(partials.plan, partials.rows);
  // All ranks have the same plan, and so take the same step. The outbox is open only in the first.
  const Chunks& all = ladder.steps[0];
  const int tokens = SPLITS ? *partials.plan.tokens - partials.rows.first - all.first_token : 0;
  int step = 0;
  while (SPLITS && step + 1 < ladder.count && tokens <= ladder.steps[step + 1].tokens) ++step;
  const Chunks& chunks = ladder.steps[step];
  if (blockIdx.x < chunks.count)
    exchange_chunks<false>({partials, SPLITS && partials.are_sent && !step}, chunks, buffer, log2_base, sinks,
                           out, lse);
  pdl_wait();
  for (int chunk = blockIdx.x; step && chunk < all.count; chunk += gridDim.x) {
    const ChunkVector vec(all, chunk, threadIdx.x);
    if (vec.exists && vec.token >= all.first_token + chunks.tokens)
      deliver({}, vec, all.dim, log2_base, out, lse);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, MERGE_BLOCKS_PER_SM)
    exchange_once(const __grid_constant__ Partials partials, Chunks chunks,
                  const __grid_constant__ SymmetricBuffer buffer, float log2_base, View<float, 1> sinks,
                  View<Elem, 3> out, View<float, 2> lse) {
  if (SPLITS) exchange_chunks<true>({partials}, chunks, buffer, log2_base, sinks, out, lse);
}
