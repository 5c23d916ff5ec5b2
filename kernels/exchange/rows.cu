// Row-by-row work that involves no other rank.
#include "common/softmax.cuh"
#include "exchange/chunk.cuh"

// Copies [gridDim.y, tokens, heads, dim] between any two layouts, times `gain`. Tokens from `filled` on
// become zeros.
extern "C" __global__ void __launch_bounds__(THREADS)
    copy(View<Elem, 4> from, int filled, float gain, View<Elem, 4> to, Chunks chunks) {
  const ChunkVector vec(chunks, blockIdx.x, threadIdx.x);
  const int outer = blockIdx.y;
  pdl_wait_and_launch_dependents();
  if (!vec.exists) return;
  uint4 data = splat(0);
  if (vec.token < filled) data = row_of(from, chunks.dim, outer, vec.token, vec.head).load(vec.column);
  if (gain != 1) {
    float x[VEC];
    unpack(data, x);
    data = pack_saturating(x, gain);
  }
  row_of(to, chunks.dim, outer, vec.token, vec.head).store(vec.column, data);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    merge_states(const __grid_constant__ States states, Chunks chunks, float log2_base, View<Elem, 3> out,
                 View<float, 2> lse) {
  const ChunkVector vec(chunks, blockIdx.x, threadIdx.x);
  pdl_wait_and_launch_dependents();
  if (!vec.exists) return;
  Merger merger(log2_base);
#pragma unroll 2
  for (int i = 0; i < states.count; ++i) {
    merger.add(State{row_of(states.out[i], chunks.dim, vec.token, vec.head).load(vec.column),
                     Stats::of_lse(states.lse[i](vec.token, vec.head) * states.rebase[i], false)});
  }
  const State state = merger.result();
  row_of(out, chunks.dim, vec.token, vec.head).store(vec.column, state.settled());
  if (vec.column == 0) lse(vec.token, vec.head) = state.stats.lse(log2_base);
}

// Merges a state into a running one in float32, [tokens, heads, dim] and [tokens, heads], and writes the
// result so far. A warp takes a row.
extern "C" __global__ void __launch_bounds__(THREADS)
    accumulate(View<Elem, 3> partial, const Stats* stats, int tokens, int heads, int dim, float* running,
               Stats* running_stats, View<float, 1> sinks, View<Elem, 3> out, View<float, 2> lse) {
  const int row = blockIdx.x * WARPS + threadIdx.x / 32, token = row / heads, head = row % heads;
  pdl_wait_and_launch_dependents();
  if (token >= tokens) return;
  const Stats before = running_stats[row];
  __syncwarp();
  for (int column = threadIdx.x % 32 * VEC; column < dim; column += 32 * VEC) {
    float* values = running + 1ll * row * dim + column;
    float earlier[VEC];
#pragma unroll
    for (int i = 0; i < VEC; ++i) earlier[i] = column + i < dim ? values[i] : 0;
    Merger merger;
    merger.add(earlier, before);
    merger.add(State{row_of(partial, dim, token, head).load(column), stats[row]});
#pragma unroll
    for (int i = 0; i < VEC; ++i)
      if (column + i < dim) values[i] = merger.total[i] * merger.softmax.normaliser();
    if (column == 0) running_stats[row] = merger.softmax;

    if (sinks.data) merger.add_sink(sinks(head));
    const State state = merger.result();
    row_of(out, dim, token, head).store(column, state.settled());
    if (column == 0 && lse.data) lse(token, head) = state.stats.lse(LOG2_E);
  }
}

// Weights this rank's output by its share of the softmax, so that the sum over ranks is the result times
// `gain`.
//
// `stats` is [ranks, tokens, heads, 2]. `out` is [heads / out_heads, tokens, out_heads, dim], and `sinks` is
// [heads / out_heads, out_heads]. `lse` gets the merged LSE of the `out_heads` heads from `lse_first` on.
// A thread takes up to 4 vectors of a row.
extern "C" __global__ void __launch_bounds__(THREADS)
    rescale(View<Elem, 3> partial, View<float, 4> stats, int ranks, int rank, float log2_base, float gain,
            int tokens, int heads, int dim, View<float, 2> sinks, View<Elem, 4> out, int out_heads,
            View<float, 2> lse, int lse_first) {
  constexpr int BATCH = 4;
  const unsigned team = ceil_div(dim, BATCH * VEC), index = blockIdx.x * THREADS + threadIdx.x;
  const unsigned row = index / team;
  const int member = index % team, token = row / heads, head = row % heads;
  pdl_wait_and_launch_dependents();
  if (token >= tokens) return;

  uint4 vectors[BATCH];
#pragma unroll
  for (int i = 0; i < BATCH; ++i)
    vectors[i] = row_of(partial, dim, token, head).load((member + i * team) * VEC);

  const auto stats_of = [&](int owner) {
    return *reinterpret_cast<const Stats*>(stats.at(owner, token, head));
  };
  Softmax softmax(log2_base);
#pragma unroll 4
  for (int other = 0; other < ranks; ++other) {
    const Stats part = stats_of(other);
    softmax.raise(part.peak);
    softmax.add(part);
  }
  if (sinks.data) softmax.add_sink(sinks(head / out_heads, head % out_heads));
  const Stats own = stats_of(rank);
  const float share = softmax.weight(own) * softmax.normaliser() * gain;
  if (lse.data && member == 0 && head >= lse_first && head < lse_first + out_heads)
    lse(token, head - lse_first) = softmax.lse(log2_base);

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
