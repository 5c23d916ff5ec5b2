// Numbers the vectors of whole tokens, for kernels that move them into or out of a cache.
#pragma once

#include "common/args.cuh"

// Token after token, head after head, the first part and then the second.
struct TokenVector {
  int token, head;
  bool is_first_part;
  int dim, column;

  __device__ TokenVector(const Cache& cache, long long index) {
    const int first = ceil_div(cache.k_dim, VEC), both = first + ceil_div(cache.v_dim, VEC);
    const unsigned row = index >> 32 ? index / both : unsigned(index) / both,
                   vector = index - 1ll * row * both;
    token = row / cache.heads;
    head = row % cache.heads;
    is_first_part = vector < first;
    dim = is_first_part ? cache.k_dim : cache.v_dim;
    column = (is_first_part ? vector : vector - first) * VEC;
  }
};
