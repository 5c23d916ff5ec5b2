// Finds a piece's keys and values in the paged cache.
#pragma once

#include "common/work.cuh"

struct PagedRows {
  const Plan& plan;
  const Cache& cache;
  const Piece& piece;

  // The page of a key, or -1 past the piece's end. Ask early: it is a load from global memory.
  __device__ int page(int key) const {
    if (key >= piece.end) return -1;
    return plan.table ? plan.table[piece.table + key / plan.page_size] : piece.table + key;
  }

  // The key's row in `part` (cache.k or cache.v), or null if it has none. Slots past the end of a
  // request may hold anything, NaN too, so they are never read.
  __device__ const char* row(const View<Elem, 4>& part, int page, int key) const {
    if (page >= cache.pages) report(plan.status, PAGE_OUTSIDE);
    return unsigned(page) < unsigned(cache.pages) ? part.at(page, key % plan.page_size, piece.kv_head)
                                                  : nullptr;
  }
};
