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
  __shared__ int ends[THREADS];  // of each row's tiles
  pdl_wait_and_launch_dependents();
  int total = 0, next = blockIdx.x;
  for (int first_row = 0; first_row < ranking.rows; first_row += THREADS) {
    const int row = first_row + threadIdx.x,
              tiles = row < ranking.rows ? List(ranking, row, level).tiles() : 0;
    const int work = tiles > 1 ? tiles : 0, end = sum_before(work, total) + work;
    ends[threadIdx.x] = end;
    __syncthreads();
    for (; next < total; next += gridDim.x) {
      const int found = first_above(ends, min(THREADS, ranking.rows - first_row), next);
      const List list(ranking, first_row + found, level);
      const int tile = next - (ends[found] - list.tiles());
      Winners(list, tile)
          .write(ranking.lists + list.row * ranking.pitch + list.next_start() + tile * ranking.k.value);
    }
  }
}

// `candidates` is [rows, k].
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    local_topk(const __grid_constant__ Ranking ranking, unsigned long long* candidates) {
  pdl_wait_and_launch_dependents();
  const List list(ranking, blockIdx.x);
  Winners(list).write(candidates + 1ll * blockIdx.x * ranking.k.value);
}

__device__ void write_row(const unsigned* positions, int count, int k, const View<int, 2>& out, int row) {
  for (int place = threadIdx.x; place < k; place += THREADS)
    out(row, place) = place < count ? int(positions[place]) : -1;
}

// One rank's scores are in the order of their positions, so only gathered candidates need sorting.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    global_topk(const __grid_constant__ Ranking ranking, View<int, 2> out) {
  pdl_wait_and_launch_dependents();
  const List list(ranking, blockIdx.x);
  const Winners winners(list);
  unsigned* positions = reinterpret_cast<unsigned*>(winners.indices);
  for (int place = threadIdx.x; place < winners.count; place += THREADS)
    positions[place] = position_of(winners[place]);
  if (ranking.gathered) __syncthreads(), sort_in_shared(positions, winners.count);
  write_row(positions, winners.count, ranking.k.value, out, blockIdx.x);
}

// If a wait expires, the row selects nothing.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    exchange_topk(const __grid_constant__ Ranking ranking, const __grid_constant__ SymmetricBuffer buffer,
                  View<int, 2> out) {
  __shared__ alignas(16) unsigned positions[MAX_TOPK];
  __shared__ int filled;
  const int k = ranking.k.value;
  LamportChannel channel(buffer);
  channel.start();
  channel.run(ranking.rows, gridDim.x, [&](int row) {
    if (threadIdx.x == 0) filled = 0;
    RowExchange peers{channel, buffer.ranks, buffer.rank};
    const List list(ranking, row);
    const Winners own(list, 0, [&](int* counts) { peers.add_up(counts); });
    for (int place = threadIdx.x; list.level && place < own.count; place += THREADS)
      own.indices[place] = local_index(ranking.dealing, position_of(own[place]));
    __syncthreads();
    peers.all_gather(own.indices, own.count, [&](int rank, uint4 data, int count) {
      const unsigned indices[4] = {data.x, data.y, data.z, data.w};
      const int place = atomicAdd(&filled, count);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (i < count && place + i < k) positions[place + i] = position_of(ranking.dealing, rank, indices[i]);
    });
    const int count = __syncthreads_or(channel.failed) ? 0 : min(filled, k);
    sort_in_shared(positions, count);
    write_row(positions, count, k, out, row);
    return true;
  });
}
