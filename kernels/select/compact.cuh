// Keeps those of each row's positions that this rank holds, packed to the front in their order.
// A block of THREADS threads takes a row.
#pragma once

#include "common/scan.cuh"
#include "common/work.cuh"

// Calls `write(place, look_up(local index))` for the positions in [begin, end), and returns how many they
// are.
template <int THREADS, class LookUp, class Write>
__device__ int compact(const View<int, 2>& positions, int row, int width, int begin, int end, int ranks,
                       int rank, int interleave, int* status, LookUp look_up, Write write) {
  constexpr int MOST = 8;
  const int each = min(ceil_div(width, THREADS), MOST);
  int count = 0;
  for (int first = 0; first < width; first += THREADS * each) {
    int wanted[MOST];
#pragma unroll
    for (int i = 0; i < MOST; ++i) {
      const int column = first + threadIdx.x * each + i;
      wanted[i] = i < each && column < width ? positions(row, column) : -1;
    }
    decltype(look_up(0)) found[MOST];
    unsigned kept = 0;
#pragma unroll
    for (int i = 0; i < MOST && i < each; ++i) {
      if (wanted[i] < -1) report(status, BAD_INDEX);
      const unsigned run = unsigned(wanted[i]) / interleave, turn = run / ranks;
      if (wanted[i] < begin || wanted[i] >= end || run - turn * ranks != rank) continue;
      found[i] = look_up(wanted[i] - int(run - turn) * interleave);
      kept |= 1 << i;
    }
    int place = sum_before(__popc(kept), count);
#pragma unroll
    for (int i = 0; i < MOST; ++i)
      if (kept >> i & 1) write(place++, found[i]);
  }
  return count;
}

// For our attention kernels: the keys that a query may see, as `Rows` describes them.
template <int THREADS>
__device__ void pick(const Picking& picking, int row, const Plan& plan) {
  const auto& [positions, spans, rows, row_count, width, window] = picking;
  const Token token = token_in(plan, rows.first + row, rows.batch);
  // Gathered keys are a span of the request, and the plan's positions count from its start.
  const int first = spans.data ? spans(row, 0) : 0, seen = token.position + 1;
  const int end = spans.data ? min(seen, int(spans(row, 1))) : seen;
  int2* picks = picks_of(rows, row);
  pdl_wait();
  const int count = compact<THREADS>(
      positions, row, end > 0 ? width : 0, first + max(seen - window, 0), first + end, plan.ranks, plan.rank,
      plan.interleave.value, plan.status,
      [&](int key) { return int2{page_of(plan, token.table, key - first), key - first}; },
      [&](int place, int2 found) { picks[place] = found; });
  if (threadIdx.x == 0) picks[-1].x = count;
}
