// How a cache stores its tokens. dcp_cupy/_formats.py lists the formats, and docs/formats.md has the bytes.
//
// Defines: FORMAT. Each format is a struct `Format` with:
//   WHOLE_ROWS           whether `cache.k` has all of an MLA token, the latent and the rope part.
//                        `cache.v` then has any scales that lie apart from it.
//   value(row, scales, column)   before any scale of the whole cache
//   store(k, v, cache, vector, data)   writes a vector of a token whose parts' rows are `k` and `v`
#pragma once

#include "common/minifloat.cuh"
#include "kv/token.cuh"

#if FORMAT == PLAIN
#include "kv/formats/plain.cuh"
#elif FORMAT == FP8
#include "kv/formats/fp8.cuh"
#elif FORMAT == FP8_DS_MLA
#include "kv/formats/fp8_ds_mla.cuh"
#elif FORMAT == NVFP4_DS_MLA
#include "kv/formats/nvfp4_ds_mla.cuh"
#elif FORMAT == FP8_DS_V4
#include "kv/formats/fp8_ds_v4.cuh"
#else
#error "this kernel does not take this cache format"
#endif

// With whole rows a warp has vectors of one part of one token, so that it can find a block's scale.
__device__ inline TokenVector vector_to_store(const Cache& cache, long long index) {
  if (Format::WHOLE_ROWS) return {1, LATENT_DIM, FORMAT == FP8_DS_V4 ? 0 : 32 * VEC, index};
  return {cache.heads, cache.k_dim, cache.v_dim, index};
}
