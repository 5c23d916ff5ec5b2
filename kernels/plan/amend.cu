// Brings into a step what only the GPU knows: rejected tokens, and a page table that lies there. Since the
// host could not, it also checks the page ids. A block takes a request.
#include "plan/tokens.cuh"

// `rejected` or `given` may be absent. The word before the plan's table, which arrives as 0, gets the highest
// page id in use.
extern "C" __global__ void __launch_bounds__(256)
    amend(int* words, int requests, Plan plan, int window, View<int, 1> rejected, View<int, 2> given) {
  const Lengths lengths{words, requests};
  const int request = blockIdx.x, queries = lengths.rows_before(request + 1) - lengths.rows_before(request);
  const int planned = words[requests + request], wanted = rejected.data ? rejected(request) : 0;
  const int length = planned - min(max(wanted, 0), planned - queries);
  if (planned - length != wanted) report(plan.status, BAD_REJECTED);
  __syncthreads();
  if (threadIdx.x == 0) words[requests + request] = length;

  // Only the pages that some query can see are checked, as on the host.
  const bool has_window = window != NO_WINDOW;
  const int begin = local_length(plan, length - queries + 1 - window);
  const int end = has_window && !queries ? 0 : local_length(plan, length);
  int* table = const_cast<int*>(plan.table);
  const int start = lengths.table(request), width = lengths.table(request + 1) - start;
  int top = 0;
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    int& page = table[start + column];
    if (given.data) page = given(request, column);
    if (begin >= end || column < begin / plan.page_size || column > (end - 1) / plan.page_size) continue;
    if (page < 0) report(plan.status, PAGE_OUTSIDE);
    top = max(top, page);
  }
  for (int bit = 1; bit < 32; bit *= 2) top = max(top, __shfl_xor_sync(WHOLE_WARP, top, bit));
  if (threadIdx.x % 32 == 0) atomicMax(table - 1, top);
}
