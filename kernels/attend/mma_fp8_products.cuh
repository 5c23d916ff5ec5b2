// The products of mma_products.cuh on a tile of e4m3 values, which are widened in registers.
#pragma once

#include "attend/mma_products.cuh"
#include "common/minifloat.cuh"

// e4m3 becomes float16 in one instruction, so that is what the tensor cores get. A lane loads four
// neighbouring bytes of a key where they expect two pairs 8 apart, so queries are reordered to match. Of
// values it loads two neighbouring columns, so even and odd columns go through separate products.
struct Fp8Products {
  static_assert(QK_DIM % 32 == 0 && V_DIM % 32 == 0, "whole matrices of bytes");
  using Operand = Half;
  static constexpr int PACKED = 2;
  unsigned q[QK_STEPS][4];
  float q_scale[2];
  float out[2 * V_STEPS][4] = {};

  // Each row is scaled by a power of two to fill float16's range, where bfloat16's digits all fit.
  template <class TileType>
  __device__ void load_queries(const TileType& tile, int first) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float x[2 * QK_STEPS][2], largest = 0x1p-100f;
#pragma unroll
      for (int i = 0; i < 2 * QK_STEPS; ++i) {
        unpack_word(load_shared_word(tile.at(first + 8 * half, lane / 4, i / 2 * 2 + lane % 4 / 2) +
                                     lane % 2 * 8 + i % 2 * 4),
                    x[i]);
        largest = fmaxf(largest, fmaxf(fabsf(x[i][0]), fabsf(x[i][1])));
      }
      q_scale[half] = power_of_two_from(max_over_lanes(largest, 1, 4) * 0x1p-15f);
      const float factor = __frcp_rn(q_scale[half]);
#pragma unroll
      for (int i = 0; i < 2 * QK_STEPS; ++i) {
        const float scaled[2] = {x[i][0] * factor, x[i][1] * factor};
        q[i / 2][i % 2 * 2 + half] = pack_word<Half>(scaled);
      }
    }
  }

  template <int N, class TileType>
  __device__ void qk(const TileType& keys, int first, float (&dots)[N][4]) const {
#pragma unroll
    for (int step = 0; step < QK_STEPS / 2; ++step) {
#pragma unroll
      for (int n = 0; n < N; n += 2) {
        unsigned k[4];
        ldmatrix(k, key_matrices(keys, first + 8 * n, step));
#pragma unroll
        for (int i = 0; i < 4; ++i)
          mma_16x8x16<Half>(dots[n + i / 2], q[2 * step + i % 2], e4m3_pair_to_halves(k[i]),
                            e4m3_pair_to_halves(k[i] >> 16));
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) dots[i / 4][i % 4] *= q_scale[i % 4 / 2];
  }

  template <class TileType>
  __device__ void pv(const TileType& values, int first, const unsigned (&weights)[4]) {
#pragma unroll
    for (int step = 0; step < V_STEPS / 2; ++step) {
      unsigned v[4];
      ldmatrix_trans(v, value_matrices(values, first, step));
#pragma unroll
      for (int i = 0; i < 4; ++i) v[i] = __byte_perm(v[i], 0, 0x3120);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        mma_16x8x16<Half>(out[4 * step + i], weights, e4m3_pair_to_halves(v[i / 2 * 2] >> i % 2 * 16),
                          e4m3_pair_to_halves(v[i / 2 * 2 + 1] >> i % 2 * 16));
    }
  }

  __device__ float2 pair(int n, int half) const {
    return {out[n / 2 * 2][2 * half + n % 2], out[n / 2 * 2 + 1][2 * half + n % 2]};
  }
  static constexpr int PAIRS = V_DIM / 8;
  __device__ static int column(int n) { return n / 2 * 16 + threadIdx.x % 4 * 4 + n % 2 * 2; }
};
