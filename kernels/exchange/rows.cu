// Row-by-row work that involves no mailbox.
#include "common/softmax.cuh"
#include "exchange/parcel.cuh"

// Copies [gridDim.y, tokens, heads, dim] between any two layouts.
extern "C" __global__ void __launch_bounds__(THREADS) copy(View<Elem, 4> from, View<Elem, 4> to, Parcels parcels) {
  const Spot spot(parcels, blockIdx.x, threadIdx.x);
  const int outer = blockIdx.y;
  wait_for_prior_kernel();
  admit_next_kernel();
  if (!spot.exists) return;
  const uint4 data = row_of(from, parcels.dim, outer, spot.token, spot.head).load(spot.column);
  row_of(to, parcels.dim, outer, spot.token, spot.head).store(spot.column, data);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    merge(const __grid_constant__ States states, Parcels parcels, float log2_base, View<Elem, 3> out,
          View<float, 2> lse) {
  const Spot spot(parcels, blockIdx.x, threadIdx.x);
  wait_for_prior_kernel();
  admit_next_kernel();
  if (!spot.exists) return;
  Blend blend(log2_base);
#pragma unroll 2
  for (int i = 0; i < states.count; ++i) {
    blend.add({row_of(states.out[i], parcels.dim, spot.token, spot.head).load(spot.column),
               incoming_lse(states.lse[i](spot.token, spot.head), false) * states.rebase[i]});
  }
  const State state = blend.result();
  row_of(out, parcels.dim, spot.token, spot.head).store(spot.column, state.settled());
  if (spot.column == 0) lse(spot.token, spot.head) = state.lse;
}

// Weights this rank's output by its share of the softmax, so that the sum over ranks is the result.
//
// `lses` is every rank's [tokens, heads]. `out` is [heads / out_heads, tokens, out_heads, dim]. `lse` gets
// the merged LSE of heads [lse_first, lse_first + lse_heads). A thread takes up to 4 vectors of a row.
extern "C" __global__ void __launch_bounds__(THREADS)
    rescale(View<Elem, 3> partial, const float* lses, int ranks, int rank, float log2_base, int tokens, int heads,
            int dim, View<Elem, 4> out, int out_heads, View<float, 2> lse, int lse_first, int lse_heads) {
  constexpr int BATCH = 4;
  const unsigned team = ceil_div(dim, BATCH * VEC), index = blockIdx.x * THREADS + threadIdx.x;
  const unsigned row = index / team;
  const int member = index % team, token = row / heads, head = row % heads;
  wait_for_prior_kernel();
  admit_next_kernel();
  if (token >= tokens) return;

  uint4 vectors[BATCH];
#pragma unroll
  for (int i = 0; i < BATCH; ++i) vectors[i] = row_of(partial, dim, token, head).load((member + i * team) * VEC);

  const long long per_rank = 1ll * tokens * heads;
  Softmax softmax{log2_base};
#pragma unroll 4
  for (int other = 0; other < ranks; ++other) {
    const float score = lses[other * per_rank + row];
    softmax.raise(score);
    softmax.add(score);
  }
  const float own = lses[rank * per_rank + row], share = softmax.weight(own) * softmax.normaliser();
  if (lse.data && member == 0 && head >= lse_first && head < lse_first + lse_heads)
    lse(token, head - lse_first) = softmax.lse();

  const Row to = row_of(out, dim, head / out_heads, token, head % out_heads);
#pragma unroll
  for (int i = 0; i < BATCH; ++i) {
    float values[VEC];
    unpack(vectors[i], values);
#pragma unroll
    for (int j = 0; j < VEC; ++j) values[j] *= share;
    to.store((member + i * team) * VEC, State{pack(values), own}.settled());
  }
}
