// From every rank's partial results to the merged output.
//
//   reduce          this rank's splits -> a plain state
//   post            this rank's splits -> a send buffer
//   collect         an inbox -> the output
//   exchange        post and collect in one launch, over peer memory
//   exchange_once   the same without loops, for splits so few that a thread has one vector at most
#include "exchange/partials.cuh"
#include "exchange/peer_wire.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    reduce(View<Elem, 3> partial, View<float, 2> partial_lse, View<int, 1> local_lens, const Elem* extra_out,
           const float* extra_lse, Plan plan, Rows rows, Parcels parcels, float log2_base,
           View<float, 1> sinks, View<Elem, 3> out, View<float, 2> lse) {
  const Partials partials{
      partial,   partial_lse, local_lens, extra_out,
      extra_lse, plan,        rows,       SPLITS && partial.data == out.data && !lse.data};
  partials.reduce(parcels, blockIdx.x, follow_prior_kernel, [&](int message, Spot spot, State state) {
    spot.head += message * parcels.heads.value;
    if (sinks.data) {
      Blend blend(log2_base);
      blend.add(state);
      blend.add_sink(sinks(spot.head));
      state = blend.result();
    }
    deliver(state, spot, parcels.dim, out, lse);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    post(View<Elem, 3> partial, View<float, 2> partial_lse, View<int, 1> local_lens, const Elem* extra_out,
         const float* extra_lse, Plan plan, Rows rows, Parcels parcels, const __grid_constant__ Mailbox box) {
  const Partials partials{partial, partial_lse, local_lens, extra_out, extra_lse, plan, rows};
  partials.reduce(parcels, blockIdx.x, follow_prior_kernel,
                  [&](int message, const Spot& spot, const State& state) {
                    unsigned char* to = box.outbox + message * box.slot_bytes;
                    if (state.has_output())
                      *reinterpret_cast<uint4*>(to + spot.vector_in_message) = state.out;
                    if (spot.column == 0) *reinterpret_cast<float*>(to + spot.lse_in_message) = state.lse;
                  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    collect(Parcels parcels, const __grid_constant__ Mailbox box, float log2_base, View<float, 1> sinks,
            View<Elem, 3> out, View<float, 2> lse) {
  const Spot spot(parcels, blockIdx.x, threadIdx.x);
  follow_prior_kernel();
  if (!spot.exists) return;
  Blend blend(log2_base);
  in_batches<MOST_STATES>(box.ranks, [&](auto batch) {
    constexpr int N = decltype(batch)::size;
    for (int first = 0; first < box.ranks; first += N) {
      State states[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const unsigned char* from = box.inbox + (first + i) * box.slot_bytes;
        if (first + i < box.ranks)
          states[i] = {*reinterpret_cast<const uint4*>(from + spot.vector_in_message),
                       *reinterpret_cast<const float*>(from + spot.lse_in_message)};
      }
      blend.add(states);
    }
  });
  if (sinks.data) blend.add_sink(sinks(spot.head));
  deliver(blend.result(), spot, parcels.dim, out, lse);
}

// Waits for one vector from each of N ranks, and merges them.
template <int N>
__device__ void receive(PeerWire& wire, int first, int ranks, const Spot& spot, Blend& blend) {
  State states[N];
  wire.await([&] {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      states[i] = {};
      if (first + i < ranks)
        states[i] = {wire.peek_vector(first + i, spot.vector_at),
                     __uint_as_float(wire.peek_word(first + i, spot.lse_at))};
    }
    int missing = -1;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const State& state = states[i];
      const bool is_there = arrived(__float_as_uint(state.lse)) & (!state.has_output() | arrived(state.out));
      missing = is_there ? missing : first + i;
    }
    return missing;
  });
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (states[i].has_output()) wire.vacate_vector(first + i, spot.vector_at);
  blend.add(states);
}

template <bool ONCE>
__device__ void exchange_parcels(const Partials& partials, const Parcels& parcels, const Mailbox& box,
                                 float log2_base, const View<float, 1>& sinks, const View<Elem, 3>& out,
                                 const View<float, 2>& lse) {
  PeerWire wire(box);
  wire.run<ONCE>(parcels.count, gridDim.x, [&](unsigned parcel) {
    // The LSE always goes, so that every rank hears from every peer in every round.
    partials.reduce<ONCE>(
        parcels, parcel, [&] { wire.start(); },
        [&](int message, const Spot& spot, const State& state) {
#pragma unroll 1
          for (int rank = message; rank < box.ranks; rank += parcels.messages) {
            if (state.has_output()) wire.send(rank, spot.vector_at, state.out);
            if (spot.leads_row) wire.send(rank, spot.lse_at, __float_as_uint(state.lse));
          }
        });
    if (!SPLITS && parcel + gridDim.x < parcels.count) partials.prefetch(parcels, parcel + gridDim.x);
    const Spot spot(parcels, parcel, thread_index());
    if (spot.exists) {
      Blend blend(log2_base);
      in_batches<MOST_STATES>(box.ranks, [&](auto batch) {
        constexpr int N = decltype(batch)::size;
        for (int first = 0; first < box.ranks; first += N) receive<N>(wire, first, box.ranks, spot, blend);
      });
      if (sinks.data) blend.add_sink(sinks(spot.head));
      deliver(wire.failed ? State{nan_vector(), NOT_A_NUMBER} : blend.result(), spot, parcels.dim, out, lse);
    }
    __syncthreads();  // a row's threads share its LSE words
    for (int rank = 0; spot.exists && spot.leads_row && rank < box.ranks; ++rank)
      wire.vacate_word(rank, spot.lse_at);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    exchange(View<Elem, 3> partial, View<float, 2> partial_lse, View<int, 1> local_lens,
             const Elem* extra_out, const float* extra_lse, Plan plan, Rows rows, Parcels parcels,
             const __grid_constant__ Mailbox box, float log2_base, View<float, 1> sinks, View<Elem, 3> out,
             View<float, 2> lse) {
  exchange_parcels<false>({partial, partial_lse, local_lens, extra_out, extra_lse, plan, rows}, parcels, box,
                          log2_base, sinks, out, lse);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    exchange_once(View<Elem, 3> partial, View<float, 2> partial_lse, View<int, 1> local_lens,
                  const Elem* extra_out, const float* extra_lse, Plan plan, Rows rows, Parcels parcels,
                  const __grid_constant__ Mailbox box, float log2_base, View<float, 1> sinks,
                  View<Elem, 3> out, View<float, 2> lse) {
  if (SPLITS)
    exchange_parcels<true>({partial, partial_lse, local_lens, extra_out, extra_lse, plan, rows}, parcels, box,
                           log2_base, sinks, out, lse);
}
