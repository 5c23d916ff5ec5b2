// Moves whole tokens as they are stored: out of pages and into position order, to gather a KV cache; back
// into pages; from page to page; and between positions, to accept a path. dcp_cupy/_ops/cuda/gather.py makes
// the tables. Each starts with where every span ends. ELEM is whatever the cache stores.
#include "common/row.cuh"
#include "kv/token.cuh"
#include "plan/tokens.cuh"

constexpr int THREADS = BLOCK_THREADS;

// Copies this rank's tokens of some spans from its pages to `first` and `second`, [rows, heads, width].
// The table is [3, spans]: ends; what makes a row a local index; where the request's page ids start.
// A page that the cache does not have, as one freed behind a window, gives zeros. If the step
// needs such a page, plan/amend.cu has left word of it.
extern "C" __global__ void __launch_bounds__(THREADS)
    read_pages(Cache cache, Plan plan, const __grid_constant__ Table given, int spans, int rows,
               View<Elem, 3> first, View<Elem, 3> second) {
  const auto [row, head, is_first, dim, column] =
      TokenVector(cache.heads, cache.k_dim, cache.v_dim, 1ll * blockIdx.x * THREADS + threadIdx.x);
  if (threadIdx.x == 0 && plan.header[TOP_PAGE] >= cache.pages) report(plan.status, PAGE_OUTSIDE);
  if (row >= rows) return;
  const long long* table = words_of(given);
  const int span = first_above(table, spans, row), key = row + table[spans + span];
  const int page = plan.table[table[2 * spans + span] + key / plan.page_size], slot = key % plan.page_size;
  uint4 data = splat(0);
  if (unsigned(page) < unsigned(cache.pages))
    data = (is_first ? row_of(cache.k, dim, page, slot, head) : row_of(cache.v, dim, page, slot, head))
               .load(column);
  (is_first ? row_of(first, dim, row, head) : row_of(second, dim, row, head)).store(column, data);
}

// Copies those of the step's new tokens that this rank owns from `first` and `second` to its pages.
extern "C" __global__ void __launch_bounds__(THREADS)
    write_pages(Cache cache, Plan plan, int rows, View<Elem, 3> first, View<Elem, 3> second) {
  const auto [row, head, is_first, dim, column] =
      TokenVector(cache.heads, cache.k_dim, cache.v_dim, 1ll * blockIdx.x * THREADS + threadIdx.x);
  const auto [page, slot] = slot_in(plan, row, rows);
  if (row >= rows || page < 0) return;
  if (page >= cache.pages) return report(plan.status, PAGE_OUTSIDE);
  row_of(is_first ? cache.k : cache.v, dim, page, slot, head)
      .store(column, row_of(is_first ? first : second, dim, row, head).load(column));
}

// A block takes one pair of pages, from and to, of one cache.
extern "C" __global__ void __launch_bounds__(THREADS)
    copy_pages(const __grid_constant__ Caches caches, Plan plan, View<int, 2> pairs) {
  const Cache& cache = caches.each[blockIdx.y];
  const unsigned source = pairs(blockIdx.x, 0), target = pairs(blockIdx.x, 1);
  if (max(source, target) >= cache.pages) return report(plan.status, BAD_PAIR);
  for (long long i = threadIdx.x; source != target; i += THREADS) {
    const auto [slot, head, is_first, dim, column] = TokenVector(cache.heads, cache.k_dim, cache.v_dim, i);
    if (slot >= plan.page_size.value) return;
    const View<Stored, 4>& part = is_first ? cache.k : cache.v;
    row_of(part, dim, target, slot, head).store(column, row_of(part, dim, source, slot, head).load(column));
  }
}

// Whether a row of `path` holds ascending indices below `tokens`, and then -1. The whole block calls it.
__device__ bool is_path(const View<int, 2>& path, int row, int width, int tokens) {
  const int at = threadIdx.x, index = at < width ? path(row, at) : -1;
  const bool follows = index < 0 || at == 0 || unsigned(path(row, at - 1)) < index;
  return __syncthreads_and(index >= -1 && index < tokens && follows);
}

// Packs the moving tokens that this rank holds, or unpacks those that it is to hold. A block takes one
// request of one cache. CpuPager.move in dcp_cupy/_ops/cpu/paging.py describes `buffer`.
extern "C" __global__ void __launch_bounds__(THREADS)
    move_paths(const __grid_constant__ Caches caches, Plan plan, Dealing dealing, View<int, 2> path,
               int width, int first_request, int batch, View<Elem, 6> buffer, int unpacks) {
  const Lengths lengths{plan.header + HEADER_WORDS, plan.header[REQUESTS]};
  const int row = blockIdx.x, request = first_request + row;
  if (lengths.requests > batch) return report(plan.status, TOO_FEW_ROWS);
  if (request >= lengths.requests) return;
  // Queries that the step did not store may have no position at all, so no path leads through them.
  const int tokens = lengths.stores(request) == lengths.queries(request) ? lengths.queries(request) : 0;
  if (!is_path(path, row, width, tokens)) return report(plan.status, BAD_PATH);
  const Cache& cache = caches.each[blockIdx.y];
  const int root = lengths.length(request) - lengths.queries(request);
  for (int i = threadIdx.x;; i += THREADS) {
    const auto [token, head, is_first, dim, column] = TokenVector(cache.heads, cache.k_dim, cache.v_dim, i);
    if (token >= width || path(row, token) < 0) return;
    const int source = root + path(row, token), target = root + token;
    if (source == target || owner_of(dealing, unpacks ? target : source) != plan.rank) continue;
    const auto [page, slot] = lengths.slot_at(plan, request, unpacks ? target : source);
    if (unsigned(page) >= unsigned(cache.pages)) {
      report(plan.status, PAGE_OUTSIDE);
      continue;
    }
    int place = 0;  // among the request's targets on the same rank
    for (int at = root; at < target; ++at) place += owner_of(dealing, at) == owner_of(dealing, target);
    const int other = owner_of(dealing, unpacks ? source : target),
              start = is_first ? 0 : round_up(cache.k_dim, VEC);
    uint4& packed = reinterpret_cast<uint4&>(buffer(other, blockIdx.y, row, place, head, start + column));
    const Row stored = row_of(is_first ? cache.k : cache.v, dim, page, slot, head);
    unpacks ? stored.store(column, packed) : void(packed = stored.load(column));
  }
}

template <class Word>
__device__ void copy_rows(const char* const* from, char* const* to, int rows, int runs, int run_bytes,
                          long long run_stride) {
  constexpr int BATCH = 4;
  const unsigned per_run = run_bytes / sizeof(Word), per_row = runs * per_run, count = rows * per_row;
  for (unsigned first = threadIdx.x; first < count; first += BATCH * THREADS) {
    Word words[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const unsigned index = first + i * THREADS;
      if (index < count) words[i] = reinterpret_cast<const Word*>(from[index / per_row])[index % per_row];
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const unsigned index = first + i * THREADS, at = index % per_row, run = runs > 1 ? at / per_run : 0;
      if (index < count)
        reinterpret_cast<Word*>(to[index / per_row] + run * run_stride)[at - run * per_run] = words[i];
    }
  }
}

// Copies `rows` gathered rows from the receive buffer to target blockIdx.y, `block_rows` of them a block.
// The table is [3 + ranks, spans]: ends; what makes a row a position; what makes it a row of the target;
// and for each rank, what makes a local index a row of its slot.
extern "C" __global__ void __launch_bounds__(THREADS)
    deinterleave(const unsigned char* recv, long long slot_bytes, const __grid_constant__ Table given,
                 int spans, int ranks, int interleave, long long rows, int block_rows,
                 const __grid_constant__ Targets targets) {
  __shared__ const char* from[THREADS];
  __shared__ char* to[THREADS];
  const auto [data, row_stride, stride, offset, runs, run_bytes, unit] = targets.each[blockIdx.y];
  const long long first = 1ll * blockIdx.x * block_rows, row = first + threadIdx.x;
  const int count = min(rows - first, 1ll * block_rows);
  if (threadIdx.x < count) {
    const long long* table = words_of(given);
    const int span = first_above(table, spans, row);
    const unsigned position = row + table[spans + span], run = position / interleave, rank = run % ranks;
    const long long source =
        run / ranks * interleave + position % interleave + table[(3 + rank) * spans + span];
    from[threadIdx.x] = (const char*)recv + rank * slot_bytes + offset + source * runs * run_bytes;
    to[threadIdx.x] = (char*)data + (row + table[2 * spans + span]) * row_stride;
  }
  __syncthreads();
  switch (unit) {
    case 16:
      return copy_rows<uint4>(from, to, count, runs, run_bytes, stride);
    case 8:
      return copy_rows<uint2>(from, to, count, runs, run_bytes, stride);
    case 4:
      return copy_rows<unsigned>(from, to, count, runs, run_bytes, stride);
    case 2:
      return copy_rows<unsigned short>(from, to, count, runs, run_bytes, stride);
    default:
      return copy_rows<char>(from, to, count, runs, run_bytes, stride);
  }
}
