// Finds a split's keys and values in the paged cache.
#pragma once

#include "common/work.cuh"

struct PagedRows {
  const Plan& plan;
  const Cache& cache;
  const KvSplit& split;

  // A key's (page, local index), with page -1 past the split's end. Ask early: it is a load from global
  // memory.
  __device__ int2 find(int key) const {
    if (key >= split.end) return {-1, key};
    return SPARSE ? split.picks[key] : int2{page_of(plan, split.table, key), key};
  }

  // The key's row in `part` (cache.k or cache.v), or null if it has none. Slots past the end of a
  // request may hold anything, NaN too, so they are never read.
  __device__ const char* row(const View<Stored, 4>& part, int2 found) const {
    if (found.x >= cache.pages) report(plan.status, PAGE_OUTSIDE);
    return unsigned(found.x) < unsigned(cache.pages)
               ? part.at(found.x, found.y % plan.page_size, split.kv_head)
               : nullptr;
  }
};
