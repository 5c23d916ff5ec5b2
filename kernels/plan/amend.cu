// Brings into a step what the host has not worked out: rejected tokens, a page table that lies on the GPU,
// and masks other than the causal one. It checks whatever the host could not. A block takes a request.
#include "plan/tokens.cuh"

// A request's masks, as in dcp_cupy/_masks.py. A bad value gives an empty one.
struct Rule {
  const Plan& plan;
  int first_row, queries;
  int planned, length;  // before and after the rejected tokens go
  int window;

  __device__ Mask refused(int word) const { return report(plan.status, word), Mask{}; }

  __device__ Mask of_range(int index, int first, int end) const {
    if (first < 0 || end < 0 || end > planned) return refused(BAD_RANGE);
    end = min(end, length);
    return {min(max(first, window_start(length - queries + index, window)), end), end, 0};
  }

  __device__ Mask of_node(int index, const View<int, 1>& parents) const {
    const int root = length - queries, end = root + index + 1;
    if (queries > MAX_TREE)
      return parents(first_row + index) == index - 1 ? Mask{window_start(end - 1, window), end, 0}
                                                     : refused(BAD_PARENT);
    unsigned long long holes = ~0ull >> MAX_TREE - 1 - index;
    int depth = -1, oldest = -1;  // the ancestor at which the window ends, if it ends inside the tree
    for (int node = index, parent; node >= 0; node = parent) {
      parent = parents(first_row + node);
      if (parent < -1 || parent >= node) return refused(BAD_PARENT);
      holes ^= 1ull << index - node;
      if (++depth == window - 1) oldest = node;
    }
    return {oldest >= 0 ? root + oldest : window_start(root + depth, window), end, holes};
  }
};

// Looks at the page ids of ranges of positions.
struct PageCheck {
  const Plan& plan;
  const int* ids;
  int top = 0;

  // By `threads` neighbouring threads.
  __device__ void look(int begin, int end, int threads) {
    const int first_key = local_length(plan, begin), end_key = local_length(plan, end);
    if (first_key >= end_key) return;
    const int last = (end_key - 1) / plan.page_size;
    for (int column = first_key / plan.page_size + threadIdx.x % threads; column <= last; column += threads) {
      if (ids[column] < 0) report(plan.status, PAGE_OUTSIDE);
      top = max(top, ids[column]);
    }
  }
};

// Each of the views may be absent. With a key range or `parents`, it fills `resolved`, which is [tokens] of
// Mask.
extern "C" __global__ void __launch_bounds__(256)
    amend(int* words, int requests, Plan plan, int window, View<int, 1> rejected, View<int, 2> given,
          int has_ranges, View<int, 1> first, View<int, 1> end, View<int, 1> parents, int* resolved) {
  const Lengths lengths{words, requests};
  const int request = blockIdx.x, queries = lengths.queries(request), stores = lengths.stores(request);
  const int planned = lengths.length(request), wanted = rejected.data ? rejected(request) : 0;
  const int length = planned - min(max(wanted, 0), planned - (has_ranges ? stores : max(stores, queries)));
  if (planned - length != wanted) report(plan.status, BAD_REJECTED);

  int* ids = const_cast<int*>(plan.table) + lengths.table(request);
  const int width = lengths.table(request + 1) - lengths.table(request);
  for (int column = threadIdx.x; given.data && column < width; column += blockDim.x)
    ids[column] = given(request, column);

  const Rule rule{plan, lengths.rows_before(request), queries, planned, length, window};
  Mask* masks = reinterpret_cast<Mask*>(resolved) + rule.first_row;
  for (int i = threadIdx.x, row = rule.first_row + i; resolved && i < queries;
       i += blockDim.x, row += blockDim.x)
    masks[i] =
        has_ranges ? rule.of_range(i, first.data ? first(row) : 0, end(row)) : rule.of_node(i, parents);
  __syncthreads();
  if (threadIdx.x == 0) words[requests + request] = length;

  // As on the host, only the pages count that are stored to, or that some query can see.
  PageCheck check{plan, ids};
  check.look(length - stores, length, blockDim.x);
  if (!has_ranges && (queries || window == NO_WINDOW))
    check.look(window_start(length - queries, window), length, blockDim.x);
  for (int i = threadIdx.x / 32; has_ranges && i < queries; i += blockDim.x / 32) {
    const Mask own = masks[i], before = i ? masks[i - 1] : Mask{};  // whose pages need no second look
    check.look(own.begin, min(own.end, before.begin), 32);
    check.look(max(own.begin, before.end), own.end, 32);
  }
  for (int bit = 1; bit < 32; bit *= 2)
    check.top = max(check.top, __shfl_xor_sync(WHOLE_WARP, check.top, bit));
  if (threadIdx.x % 32 == 0) atomicMax(plan.header + TOP_PAGE, check.top);
}
