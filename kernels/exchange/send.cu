// A layer's first launch: moves this rank's query heads, stores the new tokens that it owns and, for
// sparse attention, picks its keys.
//
// Defines: FORMAT; FP8_QUERIES, 1 if the queries travel as e4m3. A vector of a message then holds 16 of them.
#include "common/work.cuh"
#include "exchange/chunk.cuh"
#include "exchange/lamport.cuh"
#include "kv/format.cuh"
#include "select/compact.cuh"

// Queries in one or two parts, joined on the last axis.
struct JoinedRows {
  const View<Stored, 3>& first;
  const View<Stored, 3>& second;
  int first_dim, second_dim;
  float scale;  // that they are divided by as they are rounded; 0 if they already are e4m3

  __device__ uint4 load(const ChunkVector& vec) const {
    if (!FP8_QUERIES) return joined<Elem>(vec, vec.column);
    const int column = vec.column * sizeof(Elem);
    if (!scale) return joined<unsigned char>(vec, column);
    unsigned words[4];
#pragma unroll
    for (int i = 0; i < 16; i += VEC) {
      float x[VEC];
      unpack(joined<Elem>(vec, column + i), x);
      const unsigned long long bits = quantise<8>(x, scale);
#pragma unroll
      for (int j = 0; j < VEC; j += 4) words[(i + j) / 4] = bits >> 8 * j;
    }
    return {words[0], words[1], words[2], words[3]};
  }

  template <class T>
  __device__ uint4 joined(const ChunkVector& vec, int column) const {
    uint4 a = splat(0), b = splat(0);
    if (column < first_dim) a = row_of<T>(first, first_dim, vec.token, vec.head).load(column);
    if (column + RowOf<T>::COUNT > first_dim && second_dim)
      b = row_of<T>(second, second_dim, vec.token, vec.head).load(column - first_dim);
    return {a.x | b.x, a.y | b.y, a.z | b.z, a.w | b.w};
  }
};

// Pushes this rank's heads to every peer, and copies theirs to `out` as they arrive. Rows past the
// `planned` ones, if that is given, are padding and stay behind.
__device__ void gather(const JoinedRows& q, const Chunks& chunks, int channels, const int* planned,
                       int first_row, const SymmetricBuffer& buffer, const View<Elem, 4>& out) {
  const int tokens = planned ? *planned - first_row : 0;
  // When a chunk is smaller than the block, the spare threads divide the ranks.
  const int first_rank = threadIdx.x >> chunks.log2_vectors, step = THREADS >> chunks.log2_vectors;
  const auto is_peer = [&](int rank) { return rank < buffer.ranks && rank != buffer.rank; };
  LamportChannel channel(buffer);
  channel.run(chunks.count, channels, [&](unsigned chunk) {
    const ChunkVector vec(chunks, chunk, threadIdx.x - (first_rank << chunks.log2_vectors));
    Row to = row_of(out, chunks.dim, first_rank, vec.token, vec.head);
    channel.start();
    const bool takes_part = vec.exists && first_rank < buffer.ranks;
    const uint4 mine = takes_part ? q.load(vec) : splat(0);
    if (planned && ChunkVector(chunks, chunk, 0).token >= tokens) return false;
    if (!takes_part || (planned && vec.token >= tokens)) return true;
#pragma unroll 1
    for (int place = first_rank; place < buffer.ranks - 1; place += step)
      channel.send(channel.in_turn(place), vec.vector_at, mine);

    const auto receive = [&](auto batch) {
      constexpr int N = decltype(batch)::size;
      for (int first = first_rank; first < buffer.ranks; first += N * step) {
        uint4 theirs[N];
        channel.await([&] {
#pragma unroll
          for (int i = 0; i < N; ++i)
            theirs[i] =
                is_peer(first + i * step) ? channel.peek_vector(first + i * step, vec.vector_at) : mine;
          int missing = -1;
#pragma unroll
          for (int i = 0; i < N; ++i)
            if (is_peer(first + i * step) && !arrived(theirs[i])) missing = first + i * step;
          return missing;
        });
#pragma unroll
        for (int i = 0; i < N && first + i * step < buffer.ranks; ++i, to.data += step * out.stride[0]) {
          to.store(vec.column, channel.failed ? nan_vector() : theirs[i]);
          if (is_peer(first + i * step)) channel.reset_vector(first + i * step, vec.vector_at);
        }
      }
    };
    buffer.ranks <= step ? receive(Batch<1>()) : receive(Batch<4>());
    return true;
  });
}

// Copies one vector of a new token into the cache, if this rank owns the token.
__device__ void store(long long index, const View<Elem, 3>& k, const View<Elem, 3>& v, int rows,
                      const Cache& cache, const Plan& plan) {
  const TokenVector vector = vector_to_store(cache, index);
  const auto [row, head, is_k, width, column] = vector;
  const Slot token = slot_in(plan, row, rows);
  pdl_wait();
  if (row >= rows) return;
  const int dim = Format::WHOLE_ROWS && !is_k ? ROPE_DIM : width;
  const uint4 data = (is_k ? row_of(k, dim, row, head) : row_of(v, dim, row, head)).load(column);
  if (token.page < 0) return;
  if (token.page >= cache.pages) return report(plan.status, PAGE_OUTSIDE);
  Format::store(cache.k.at(token.page, token.slot, head), cache.v.at(token.page, token.slot, head), cache,
                vector, data);
}

// The first `query_blocks` blocks move the queries: to every rank's `out[this rank]` over peer memory, or
// without a symmetric buffer to `out[0]`. The next pick a row's keys each, and the rest store `rows` rows of
// `k` and `v`. The queries are the batch's rows from `first_row` on.
extern "C" __global__ void __launch_bounds__(THREADS, SEND_BLOCKS_PER_SM)
    send(View<Stored, 3> q, View<Stored, 3> q_rest, int first_dim, int rest_dim, float q_scale, Chunks chunks,
         int query_blocks, const int* planned, int first_row, const __grid_constant__ SymmetricBuffer buffer,
         View<Elem, 4> out, View<Elem, 3> k, View<Elem, 3> v, int rows, Cache cache, Plan plan,
         Picking picking) {
  const JoinedRows joined{q, q_rest, first_dim, rest_dim, q_scale};
  if (blockIdx.x < query_blocks && buffer.control)
    return gather(joined, chunks, query_blocks, planned, first_row, buffer, out);
  pdl_launch_dependents();
  const int after_queries = blockIdx.x - query_blocks, after_picks = after_queries - picking.count;
  if (after_queries >= 0 && after_picks < 0) return pick<THREADS>(picking, after_queries, plan);
  if (after_picks >= 0) return store(1ll * after_picks * THREADS + threadIdx.x, k, v, rows, cache, plan);
  pdl_wait();
  const ChunkVector vec(chunks, blockIdx.x, threadIdx.x);
  if (vec.exists) row_of(out, chunks.dim, 0, vec.token, vec.head).store(vec.column, joined.load(vec));
}
