// Keeps those of each row's positions that this rank holds, packed to the front in their order.
// A block takes a row.
#include "common/scan.cuh"
#include "common/work.cuh"

constexpr int THREADS = 512, EACH = 4;

// Calls `write(place, local index)` for the positions in [begin, end), and returns how many they are.
template <class Write>
__device__ int compact(const View<int, 2>& positions, int width, int begin, int end, int ranks, int rank,
                       int interleave, int* status, Write write) {
  int count = 0;
  for (int first = 0; first < width; first += THREADS * EACH) {
    int keys[EACH], kept = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const int column = first + threadIdx.x * EACH + i,
                position = column < width ? positions(blockIdx.x, column) : -1;
      if (position < -1) report(status, BAD_INDEX);
      const unsigned run = unsigned(position) / interleave, turn = run / ranks;
      const bool keeps = position >= begin && position < end && run - turn * ranks == rank;
      keys[i] = keeps ? position - int(run - turn) * interleave : -1;
      kept += keeps;
    }
    int place = sum_before(kept, count);
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      if (keys[i] >= 0) write(place++, keys[i]);
  }
  return count;
}

// For our attention kernels: the keys that each query may see, as `Rows` describes them.
extern "C" __global__ void __launch_bounds__(THREADS)
    pick(View<int, 2> positions, int width, Rows rows, Plan plan, int window) {
  admit_next_kernel();
  const Token token = token_in(plan, rows.first + blockIdx.x, rows.batch);
  const int end = token.position + 1;
  int2* picks = picks_of(rows, blockIdx.x);
  wait_for_prior_kernel();
  const int count = compact(
      positions, end > 0 ? width : 0, max(end - window, 0), end, plan.ranks, plan.rank, plan.interleave,
      plan.status, [&](int place, int key) { picks[place] = {page_of(plan, token.table, key), key}; });
  if (threadIdx.x == 0) picks[-1].x = count;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    localise(View<int, 2> positions, int width, int ranks, int rank, int interleave, int* status,
             View<int, 2> out, View<int, 1> counts) {
  follow_prior_kernel();
  const int count = compact(positions, width, 0, 0x7fffffff, ranks, rank, interleave, status,
                            [&](int place, int key) { out(blockIdx.x, place) = key; });
  for (int place = count + threadIdx.x; place < width; place += THREADS) out(blockIdx.x, place) = -1;
  if (threadIdx.x == 0) counts(blockIdx.x) = count;
}
