// The exact top k of scores that are sharded over ranks. docs/sparse.md has the steps.
//
// `narrow` keeps the best k of each tile of a long row, with a block for each tile, until the row fits one.
// A block then takes a row: `exchange_topk` selects with the other ranks, through peer memory. Without that,
// `local_topk` finds this rank's best k, the ranks gather those, and `global_topk` selects among them.
#include "select/candidates.cuh"
#include "select/peers.cuh"
#include "select/sort.cuh"

// Makes the lists of the next level. The tiles of all rows that need one are dealt to the blocks in turn.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    narrow(const __grid_constant__ Ranking ranking, int level) {
  __shared__ int4 job;  // a row, the tile of it, and its list's count and start
  pdl_wait_and_launch_dependents();
  int total = 0, next = blockIdx.x;
  for (int first_row = 0; first_row < ranking.rows; first_row += THREADS) {
    const int row = first_row + threadIdx.x;
    const List own = row < ranking.rows ? List::of(ranking, row, level) : List{ranking};
    const int tiles = own.tiles() > 1 ? own.tiles() : 0, before = sum_before(tiles, total);
    for (; next < total; next += gridDim.x) {
      if (next >= before && next < before + tiles) job = {row, next - before, own.count, own.start};
      __syncthreads();
      const List list{ranking, job.x, job.z, level, job.w};
      const int tile = job.y;
      Winners(list, tile)
          .write(ranking.lists + list.row * ranking.pitch + list.next_start() + tile * ranking.k.value);
    }
  }
}

// `candidates` is [rows, k].
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    local_topk(const __grid_constant__ Ranking ranking, unsigned long long* candidates) {
  pdl_wait_and_launch_dependents();
  const List list = List::of(ranking, blockIdx.x);
  Winners(list).write(candidates + 1ll * blockIdx.x * ranking.k.value);
}

template <class Position>
__device__ void write_row(const View<int, 2>& out, int row, int count, int k, Position position_at) {
#pragma unroll 1
  for (unsigned place = threadIdx.x; place < k; place += THREADS)
    out(row, place) = place < count ? position_at(place) : -1;
}

// One rank's scores are in the order of their positions, so only gathered candidates need sorting.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    global_topk(const __grid_constant__ Ranking ranking, View<int, 2> out) {
  pdl_wait_and_launch_dependents();
  const List list = List::of(ranking, blockIdx.x);
  const Winners winners(list);
  const auto position_at = [&](int place) { return position_of(winners[place]); };
  if (!ranking.gathered) return write_row(out, blockIdx.x, winners.count, ranking.k.value, position_at);
  int* positions = winners.indices;
  for (int place = threadIdx.x; place < winners.count; place += THREADS)
    positions[place] = position_at(place);
  __syncthreads();
  sort_in_shared(reinterpret_cast<unsigned*>(positions), winners.count);
  write_row(out, blockIdx.x, winners.count, ranking.k.value, [&](int place) { return positions[place]; });
}

// If a wait expires, the row selects nothing.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    exchange_topk(const __grid_constant__ Ranking ranking, const __grid_constant__ SymmetricBuffer buffer,
                  View<int, 2> out) {
  __shared__ alignas(16) unsigned positions[MAX_TOPK];
  const int k = ranking.k.value;
  LamportChannel channel(buffer);
  channel.start();
  channel.run(ranking.rows, gridDim.x, [&](int row) {
    RowExchange peers{channel, buffer.ranks, buffer.rank};
    const List list = List::of(ranking, row);
    const Winners own(list, 0, [&](int* counts) { peers.add_up(counts); });
#pragma unroll 1
    for (int place = threadIdx.x; list.level && place < own.count; place += THREADS)
      own.indices[place] = local_index(ranking.dealing, position_of(own[place]));
    __syncthreads();
    const int total = peers.all_gather(own.indices, own.count, [&](int place, int rank, unsigned index) {
      if (place < k) positions[place] = position_of(ranking.dealing, rank, index);
    });
    const int count = __syncthreads_or(channel.failed) ? 0 : min(total, k);
    sort_in_shared(positions, count);
    write_row(out, row, count, k, [&](int place) { return int(positions[place]); });
    return true;
  });
}
