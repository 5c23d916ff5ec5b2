// A step's requests, as dcp_cupy/_ops/cuda/paging.py uploads them.
#pragma once

#include "common/scan.cuh"
#include "common/slots.cuh"

struct Lengths {
  // [4, requests]: where its rows end, its length, where its page ids end, and where its new tokens end
  const int* words;
  int requests;

  __device__ int tokens() const { return rows_before(requests); }
  __device__ int rows_before(int request) const { return start(0, request); }
  __device__ int queries(int request) const { return words[request] - rows_before(request); }
  __device__ int request_of(int row) const { return first_above(words, requests, row); }
  __device__ int length(int request) const { return words[requests + request]; }
  __device__ int position_of(int request, int row) const { return length(request) - (words[request] - row); }
  __device__ int stores(int request) const { return start(3, request + 1) - start(3, request); }

  // Where the request's page ids start or, without pages, its keys.
  __device__ int table(int request) const { return start(2, request); }

  // How many keys this rank has of the request's positions before `position`.
  __device__ int keys_before(const Plan& plan, int request, int position) const {
    if (plan.table) return local_length(plan, position);
    return min(max(position, 0), table(request + 1) - table(request));
  }

  // A position's local index, or -1 if it is not here.
  __device__ int key_at(const Plan& plan, int request, int position) const {
    const int key = keys_before(plan, request, position);
    return keys_before(plan, request, position + 1) > key ? key : -1;
  }

  __device__ Slot slot_at(const Plan& plan, int request, int position) const {
    const int key = key_at(plan, request, position);
    return key < 0 ? Slot{-1, 0} : Slot{page_of(plan, table(request), key), key % plan.page_size};
  }

  __device__ Slot slot_of_new_token(const Plan& plan, int row) const {
    const int* ends = words + 3 * requests;
    const int request = first_above(ends, requests, row);
    return slot_at(plan, request, length(request) - (ends[request] - row));
  }

 private:
  __device__ int start(int vector, int request) const {
    return request ? words[vector * requests + request - 1] : 0;
  }
};

// The first position that a window lets a query at this one see.
__device__ inline int window_start(int position, int window) { return max(max(position + 1, 0) - window, 0); }
