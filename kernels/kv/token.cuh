// Numbers the vectors of whole tokens, for kernels that move them into or out of a cache.
#pragma once

#include "common/args.cuh"

// Token after token, head after head, the first part and then the second.
struct TokenVector {
  int token, head;
  bool is_first_part;
  int dim, column;

  __device__ TokenVector(int heads, int first_dim, int second_dim, long long index) {
    const int first = ceil_div(first_dim, VEC), both = first + ceil_div(second_dim, VEC);
    const unsigned row = index >> 32 ? index / both : unsigned(index) / both,
                   vector = index - 1ll * row * both;
    token = row / heads;
    head = row % heads;
    is_first_part = vector < first;
    dim = is_first_part ? first_dim : second_dim;
    column = (is_first_part ? vector : vector - first) * VEC;
  }
};

// What the cache's stored values of this vector are multiplied by.
__device__ inline float scale_of(const Cache& cache, const TokenVector& vector) {
  if (cache.head_scales) return cache.head_scales[2 * vector.head + !vector.is_first_part];
  return vector.is_first_part ? cache.k_scale : cache.v_scale;
}
