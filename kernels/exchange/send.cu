// A layer's first launch: moves this rank's query heads, stores the new tokens that it owns and, for
// sparse attention, picks its keys.
//
// Defines: FORMAT.
#include "common/work.cuh"
#include "exchange/peer_wire.cuh"
#include "kv/format.cuh"
#include "select/compact.cuh"

// Queries in one or two parts, joined on the last axis.
struct JoinedRows {
  const View<Elem, 3>& first;
  const View<Elem, 3>& second;
  int first_dim, dim;

  __device__ uint4 load(const Spot& spot) const {
    uint4 a = splat(0), b = splat(0);
    if (spot.column < first_dim) a = row_of(first, first_dim, spot.token, spot.head).load(spot.column);
    if (spot.column + VEC > first_dim && second.data)
      b = row_of(second, dim - first_dim, spot.token, spot.head).load(spot.column - first_dim);
    return {a.x | b.x, a.y | b.y, a.z | b.z, a.w | b.w};
  }
};

// Pushes this rank's heads to every peer, and copies theirs to `out` as they arrive.
__device__ void gather(const JoinedRows& q, const Parcels& parcels, int channels, const Mailbox& box,
                       const View<Elem, 4>& out) {
  // When a parcel is smaller than the block, the spare threads divide the ranks.
  const int first_rank = threadIdx.x >> parcels.log2_vectors, step = THREADS >> parcels.log2_vectors;
  const auto is_peer = [&](int rank) { return rank < box.ranks && rank != box.rank; };
  PeerWire wire(box);
  wire.run(parcels.count, channels, [&](unsigned parcel) {
    const Spot spot(parcels, parcel, threadIdx.x - (first_rank << parcels.log2_vectors));
    Row to = row_of(out, parcels.dim, first_rank, spot.token, spot.head);
    wire.start();
    if (!spot.exists || first_rank >= box.ranks) return;
    const uint4 mine = q.load(spot);
#pragma unroll 1
    for (int rank = first_rank; rank < box.ranks; rank += step)
      if (rank != box.rank) wire.send(rank, spot.vector_at, mine);

    const auto receive = [&](auto batch) {
      constexpr int N = decltype(batch)::size;
      for (int first = first_rank; first < box.ranks; first += N * step) {
        uint4 theirs[N];
        wire.await([&] {
#pragma unroll
          for (int i = 0; i < N; ++i)
            theirs[i] = is_peer(first + i * step) ? wire.peek_vector(first + i * step, spot.vector_at) : mine;
          int missing = -1;
#pragma unroll
          for (int i = 0; i < N; ++i)
            if (is_peer(first + i * step) && !arrived(theirs[i])) missing = first + i * step;
          return missing;
        });
#pragma unroll
        for (int i = 0; i < N && first + i * step < box.ranks; ++i, to.data += step * out.stride[0]) {
          to.store(spot.column, wire.failed ? nan_vector() : theirs[i]);
          if (is_peer(first + i * step)) wire.vacate_vector(first + i * step, spot.vector_at);
        }
      }
    };
    box.ranks <= step ? receive(Batch<1>()) : receive(Batch<4>());
  });
}

// Copies one vector of a new token into the cache, if this rank owns the token.
__device__ void store(long long index, const View<Elem, 3>& k, const View<Elem, 3>& v, int rows,
                      const Cache& cache, const Plan& plan) {
  const TokenVector vector = vector_to_store(cache, index);
  const auto [row, head, is_k, width, column] = vector;
  const Token token = token_in(plan, row, rows);
  wait_for_prior_kernel();
  if (row >= rows) return;
  const int dim = Format::WHOLE_ROWS && !is_k ? 64 : width;
  const uint4 data = (is_k ? row_of(k, dim, row, head) : row_of(v, dim, row, head)).load(column);
  if (token.page < 0) return;
  if (token.page >= cache.pages) return report(plan.status, PAGE_OUTSIDE);
  Format::store(cache.k.at(token.page, token.slot, head), cache.v.at(token.page, token.slot, head), cache,
                vector, data);
}

// The first `query_blocks` blocks move the queries: to every rank's `out[this rank]` over peer memory, or
// without a mailbox to `out[0]`. The next pick a row's keys each, and the rest store `rows` rows of `k` and
// `v`.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
    send(View<Elem, 3> q, View<Elem, 3> q_rest, int first_dim, Parcels parcels, int query_blocks,
         const __grid_constant__ Mailbox box, View<Elem, 4> out, View<Elem, 3> k, View<Elem, 3> v, int rows,
         Cache cache, Plan plan, Picking picking) {
  const JoinedRows joined{q, q_rest, first_dim, parcels.dim};
  if (blockIdx.x < query_blocks && box.control) return gather(joined, parcels, query_blocks, box, out);
  admit_next_kernel();
  const int after_queries = blockIdx.x - query_blocks, after_picks = after_queries - picking.count;
  if (after_queries >= 0 && after_picks < 0) return pick<THREADS>(picking, after_queries, plan);
  if (after_picks >= 0) return store(1ll * after_picks * THREADS + threadIdx.x, k, v, rows, cache, plan);
  wait_for_prior_kernel();
  const Spot spot(parcels, blockIdx.x, threadIdx.x);
  if (spot.exists) row_of(out, parcels.dim, 0, spot.token, spot.head).store(spot.column, joined.load(spot));
}
