// Waits for the ranks' states of a chunk in peer memory, and merges them.
#pragma once

#include "exchange/lamport.cuh"
#include "exchange/partials.cuh"

__device__ inline uint2 bits_of(const Stats& x) { return {__float_as_uint(x.peak), __float_as_uint(x.sum)}; }

// Statistics travel with the sign of their sum set if no vectors come with them. The sum may be NaN.
__device__ inline uint2 to_bits(const Stats& x, bool with_vectors) {
  return {bits_of(x).x, bits_of(x).y & 0x7fffffff | unsigned(!with_vectors) << 31};
}
__device__ inline Stats from_bits(uint2 bits) { return {__uint_as_float(bits.x), __uint_as_float(bits.y)}; }
__device__ inline bool has_vectors(const Stats& x) { return __float_as_int(x.sum) >= 0; }
__device__ inline bool arrived(const Stats& x) { return arrived(bits_of(x)); }

// A thread's part in receiving a chunk. If the block has threads to spare, several lanes share a vector's
// ranks, so that all are polled in one trip to L2.
class Receiver {
  static constexpr int MOST_LANES = SPLITS && MOST_STATES > 2 ? 8 : 1;
  const int log2_lanes, apart = 32 >> log2_lanes;  // of those that share a vector
  const int thread = thread_index(), own = thread % 32 >> 5 - log2_lanes, first_vector = thread / 32 * apart;
  int first_rank, end_rank;

  __device__ static int log2_lanes_for(const Chunks& chunks, int ranks) {
    return MOST_LANES > 1 ? 31 - __clz(min(min(THREADS >> chunks.log2_vectors, ranks), MOST_LANES)) : 0;
  }

 public:
  const ChunkVector vec;
  const bool in_warp;  // whether any thread of its warp receives

  __device__ Receiver(const Chunks& chunks, unsigned chunk, int ranks)
      : log2_lanes(log2_lanes_for(chunks, ranks)),
        vec(chunks, chunk, first_vector + (thread & apart - 1)),
        in_warp(first_vector >> chunks.log2_vectors == 0) {
    const int each = ranks + (1 << log2_lanes) - 1 >> log2_lanes;
    first_rank = own * each;
    end_rank = vec.exists ? min(first_rank + each, ranks) : 0;
  }

  __device__ bool delivers() const { return vec.exists && own == 0; }

  // The whole warp must call it. The result is complete in the lanes that deliver.
  __device__ Merger merge(LamportChannel& channel, float log2_base) const {
    Merger merger(log2_base);
    in_batches<MOST_STATES>(end_rank - first_rank, [&](auto batch) {
      constexpr int N = decltype(batch)::size;
      for (int first = first_rank; first < end_rank; first += N) receive<N>(channel, first, merger);
    });
    merger.join_lanes(apart);
    return merger;
  }

  // Once the whole block has read them.
  __device__ void reset_stats(const LamportChannel& channel) const {
    for (int rank = first_rank; vec.leads_row && rank < end_rank; ++rank)
      channel.reset_pair(rank, vec.stats_at);
  }

 private:
  template <int N>
  __device__ void receive(LamportChannel& channel, int first, Merger& merger) const {
    State states[N];
    channel.await([&] {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        states[i] = {{}, {LOWEST, -0.f}};  // empty, and with no vectors to wait for
        if (first + i < end_rank)
          states[i] = {channel.peek_vector(first + i, vec.vector_at),
                       from_bits(channel.peek_pair(first + i, vec.stats_at))};
      }
      int missing = -1;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const State& state = states[i];
        const bool is_there = arrived(state.stats) & (!has_vectors(state.stats) | arrived(state.out));
        missing = is_there ? missing : first + i;
      }
      return missing;
    });
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (has_vectors(states[i].stats)) channel.reset_vector(first + i, vec.vector_at);
    merger.add(states);
  }
};
