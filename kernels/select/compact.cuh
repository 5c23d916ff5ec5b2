// Keeps those of each row's positions that this rank holds, packed to the front in their order.
// A block of THREADS threads takes a row.
#pragma once

#include "common/scan.cuh"
#include "common/work.cuh"

// Calls `write(place, look_up(position))` for the positions that it `keeps`, and returns how many they are.
template <int THREADS, class Keeps, class LookUp, class Write>
__device__ int compact(const View<int, 2>& positions, int row, int width, int* status, Keeps keeps,
                       LookUp look_up, Write write) {
  constexpr int MOST = 8;
  const int each = min(ceil_div(width, THREADS), MOST), lane = threadIdx.x % 32;
  int count = 0;
  for (int first = 0; first < width; first += THREADS * each) {
    int wanted[MOST];
#pragma unroll
    for (int i = 0; i < MOST; ++i) {  // a warp reads, and then writes, side by side
      const int column = first + (threadIdx.x / 32 * each + i) * 32 + lane;
      wanted[i] = i < each && column < width ? positions(row, column) : -1;
    }
    decltype(look_up(0)) found[MOST];
    unsigned kept = 0;
#pragma unroll
    for (int i = 0; i < MOST && i < each; ++i) {
      if (wanted[i] < -1) report(status, BAD_INDEX);
      if (wanted[i] < 0 || !keeps(wanted[i])) continue;
      found[i] = look_up(wanted[i]);
      kept |= 1 << i;
    }
    int place = __shfl_sync(WHOLE_WARP, sum_before(__popc(kept), count), 0);
#pragma unroll
    for (int i = 0; i < MOST && i < each; ++i) {
      const unsigned lanes = __ballot_sync(WHOLE_WARP, kept >> i & 1);
      if (kept >> i & 1) write(place + __popc(lanes & (1u << lane) - 1), found[i]);
      place += __popc(lanes);
    }
  }
  return count;
}

// For our attention kernels: the keys that a query may see, as `Rows` describes them.
template <int THREADS>
__device__ void pick(const Picking& picking, int row, const Plan& plan) {
  const Dealing& dealing = picking.dealing;
  const Query query = query_in(plan, picking.rows.first + row, picking.rows.batch);
  // Gathered keys are a span of the request, and the plan's positions count from its start.
  const long long* span = picking.gathered.data ? &picking.gathered(row, 0) : nullptr;
  const int first = span ? span[0] : 0;
  int2* picks = picks_of(picking.rows, row);
  pdl_wait();
  const int count = compact<THREADS>(
      picking.positions, row, query.table < 0 ? 0 : picking.width, plan.status,
      [&](int position) {
        return span ? query.keys.sees(position - first)
                    : query.positions.sees(position) && owner_of(dealing, position) == dealing.rank;
      },
      [&](int position) {
        const int key = local_index(dealing, position);
        if (span) return int2{key + int(span[2 + owner_of(dealing, position)]), position - first};
        return int2{page_of(plan, query.table, key), key};
      },
      [&](int place, int2 found) { picks[place] = found; });
  if (threadIdx.x == 0) picks[-1].x = count;
}
