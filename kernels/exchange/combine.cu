// From every rank's partial results to the merged output.
//
//   reduce     this rank's splits -> a plain state
//   post       this rank's splits -> a send buffer
//   collect    an inbox -> the output
//   exchange   post and collect in one launch, over peer memory
#include "exchange/partials.cuh"
#include "exchange/peer_wire.cuh"

constexpr int RANK_BATCH = 8;  // ranks in flight

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    reduce(View<Elem, 3> partial, View<float, 2> partial_lse, View<int, 1> local_lens, const Elem* extra_out,
           const float* extra_lse, Plan plan, Rows rows, Parcels parcels, float log2_base, View<float, 1> sinks,
           View<Elem, 3> out, View<float, 2> lse) {
  const Partials partials{partial, partial_lse, local_lens, extra_out, extra_lse, plan, rows};
  wait_for_prior_kernel();
  admit_next_kernel();
  partials.reduce(parcels, blockIdx.x, [&](int, const Spot& spot, State state) {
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
         const float* extra_lse, Plan plan, Rows rows, Parcels parcels, Mailbox box) {
  const Partials partials{partial, partial_lse, local_lens, extra_out, extra_lse, plan, rows};
  wait_for_prior_kernel();
  admit_next_kernel();
  partials.reduce(parcels, blockIdx.x, [&](int message, const Spot& spot, const State& state) {
    unsigned char* to = box.outbox + message * box.slot_bytes;
    if (state.has_output()) *reinterpret_cast<uint4*>(to + spot.vector_in_message) = state.out;
    if (spot.column == 0) *reinterpret_cast<float*>(to + spot.lse_in_message) = state.lse;
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    collect(Parcels parcels, Mailbox box, float log2_base, View<float, 1> sinks, View<Elem, 3> out,
            View<float, 2> lse) {
  const Spot spot(parcels, blockIdx.x, threadIdx.x);
  wait_for_prior_kernel();
  admit_next_kernel();
  if (!spot.exists) return;
  Blend blend(log2_base);
  for (int first = 0; first < box.ranks; first += RANK_BATCH) {
    State states[RANK_BATCH];
#pragma unroll
    for (int i = 0; i < RANK_BATCH; ++i) {
      const unsigned char* from = box.inbox + (first + i) * box.slot_bytes;
      states[i].lse = NEGATIVE_INFINITY;
      if (first + i < box.ranks)
        states[i] = {*reinterpret_cast<const uint4*>(from + spot.vector_in_message),
                     *reinterpret_cast<const float*>(from + spot.lse_in_message)};
    }
#pragma unroll
    for (int i = 0; i < RANK_BATCH; ++i) blend.add(states[i]);
  }
  if (sinks.data) blend.add_sink(sinks(spot.head));
  deliver(blend.result(), spot, parcels.dim, out, lse);
}

// Waits for one vector from every rank and merges them in rank order.
__device__ State receive(PeerWire& wire, int ranks, const Spot& spot, float log2_base, const View<float, 1>& sinks) {
  Blend blend(log2_base);
  for (int first = 0; first < ranks; first += RANK_BATCH) {
    State states[RANK_BATCH];
    wire.await([&] {
#pragma unroll
      for (int i = 0; i < RANK_BATCH; ++i) {
        states[i].lse = NEGATIVE_INFINITY;
        if (first + i < ranks)
          states[i] = {wire.peek_vector(first + i, spot.vector_at),
                       __uint_as_float(wire.peek_word(first + i, spot.lse_at))};
      }
      int missing = -1;
#pragma unroll
      for (int i = 0; i < RANK_BATCH; ++i) {
        const State& state = states[i];
        if (!arrived(__float_as_uint(state.lse)) || (state.has_output() && !arrived(state.out))) missing = first + i;
      }
      return missing;
    });
#pragma unroll
    for (int i = 0; i < RANK_BATCH; ++i) {
      if (states[i].has_output()) wire.vacate_vector(first + i, spot.vector_at);
      blend.add(states[i]);
    }
  }
  if (sinks.data) blend.add_sink(sinks(spot.head));
  return wire.failed ? State{nan_vector(), NOT_A_NUMBER} : blend.result();
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    exchange(View<Elem, 3> partial, View<float, 2> partial_lse, View<int, 1> local_lens, const Elem* extra_out,
             const float* extra_lse, Plan plan, Rows rows, Parcels parcels, Mailbox box, float log2_base,
             View<float, 1> sinks, View<Elem, 3> out, View<float, 2> lse) {
  const Partials partials{partial, partial_lse, local_lens, extra_out, extra_lse, plan, rows};
  wait_for_prior_kernel();
  PeerWire wire(box);
  wire.run(parcels.count, gridDim.x, [&](unsigned parcel) {
    // The LSE always goes, so that every rank hears from every peer in every round.
    partials.reduce(parcels, parcel, [&](int message, const Spot& spot, const State& state) {
#pragma unroll 1
      for (int rank = message; rank < box.ranks; rank += parcels.messages) {
        if (state.has_output()) wire.send(rank, spot.vector_at, state.out);
        if (spot.leads_row) wire.send(rank, spot.lse_at, __float_as_uint(state.lse));
      }
    });
    const Spot spot(parcels, parcel, threadIdx.x);
    if (spot.exists) deliver(receive(wire, box.ranks, spot, log2_base, sinks), spot, parcels.dim, out, lse);
    __syncthreads();  // a row's threads share its LSE words
    for (int rank = 0; spot.exists && spot.leads_row && rank < box.ranks; ++rank) wire.vacate_word(rank, spot.lse_at);
  });
}
