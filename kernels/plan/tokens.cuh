// Finds each query token's request, position and slot.
#pragma once

#include "common/scan.cuh"
#include "common/work.cuh"

// A step's lengths, as dcp_cupy/_ops/cuda/paging.py uploads them.
struct Lengths {
  const int* words;  // [3, requests]: where its rows end, its length, and where its page ids end
  int requests;

  __device__ int tokens() const { return rows_before(requests); }
  __device__ int rows_before(int request) const { return request ? words[request - 1] : 0; }
  __device__ int request_of(int row) const { return first_above(words, requests, row); }

  // Where the request's page ids start or, without pages, its keys.
  __device__ int table(int request) const { return request ? words[2 * requests + request - 1] : 0; }

  // How many keys this rank has of the request's positions before `position`.
  __device__ int keys_before(const Plan& plan, int request, int position) const {
    if (plan.table) return local_length(plan, position);
    return min(max(position, 0), table(request + 1) - table(request));
  }

  // Works a row's token out, and puts it in the plan.
  __device__ Token place(const Plan& plan, int request, int row) const {
    const int position = words[requests + request] - (words[request] - row), start = table(request);
    const int key = keys_before(plan, request, position);
    const bool owned = keys_before(plan, request, position + 1) > key;
    return reinterpret_cast<Token*>(plan.slots)[row] = {owned ? page_of(plan, start, key) : -1,
                                                        key % plan.page_size, start, position};
  }
};
