// A warp's two products on mma.sync, for 16 query rows.
#pragma once

#include "attend/output.cuh"

constexpr int QK_STEPS = ceil_div(QK_DIM, 16), V_STEPS = ceil_div(V_DIM, 16);

// Where a lane points for the four matrices of 16 keys and 32 bytes: as keys, and as values.
template <class TileType>
__device__ inline unsigned key_matrices(const TileType& tile, int first, int step) {
  return tile.at(first, threadIdx.x % 8 + threadIdx.x % 32 / 16 * 8, 2 * step + threadIdx.x / 8 % 2);
}

template <class TileType>
__device__ inline unsigned value_matrices(const TileType& tile, int first, int step) {
  return tile.at(first, threadIdx.x % 16, 2 * step + threadIdx.x % 32 / 16);
}

// Calls `use(i, matrices)` on what `load(i, matrices)` has read AHEAD turns before.
template <int COUNT, int AHEAD, class Load, class Use>
__device__ inline void read_ahead(Load load, Use use) {
  unsigned held[AHEAD + 1][4];
#pragma unroll
  for (int i = 0; i < COUNT + AHEAD; ++i) {
    if (i < COUNT) load(i, held[i % (AHEAD + 1)]);
    if (i >= AHEAD) use(i - AHEAD, held[(i - AHEAD) % (AHEAD + 1)]);
  }
}

// TEAM neighbouring warps have the same rows, and take the steps of 16 columns in turn.
template <int TEAM>
struct ElemProducts {
  using Operand = Elem;
  static constexpr int PACKED = 1;  // values in 16 bits
  static constexpr int OWN_QK = ceil_div(QK_STEPS, TEAM), OWN_V = ceil_div(V_STEPS, TEAM);
  // With registers to spare, the compiler reads ahead by itself. A team has none, and would wait for each
  // read.
  static constexpr int AHEAD = TEAM > 1 ? 2 : 0;
  unsigned q[OWN_QK][4];
  float out[2 * OWN_V][4] = {};

  __device__ static unsigned step(int i) { return TEAM * i | threadIdx.x / 32 % TEAM; }

  template <class TileType>
  __device__ void load_queries(const TileType& tile, int first) {
#pragma unroll
    for (int i = 0; i < OWN_QK; ++i)
      if (step(i) < QK_STEPS) ldmatrix(q[i], value_matrices(tile, first, step(i)));
  }

  template <int N, class TileType>
  __device__ void qk(const TileType& keys, int first, float (&dots)[N][4]) const {
    const auto exists = [](int i) { return step(2 * i / N) < QK_STEPS; };
    read_ahead<OWN_QK * N / 2, AHEAD>(
        [&](int i, unsigned (&k)[4]) {
          if (exists(i)) ldmatrix(k, key_matrices(keys, first + 2 * i % N * 8, step(2 * i / N)));
        },
        [&](int i, unsigned (&k)[4]) {
          if (!exists(i)) return;
          mma_16x8x16<Elem>(dots[2 * i % N], q[2 * i / N], k[0], k[1]);
          mma_16x8x16<Elem>(dots[2 * i % N + 1], q[2 * i / N], k[2], k[3]);
        });
  }

  template <class TileType>
  __device__ void pv(const TileType& values, int first, const unsigned (&weights)[4]) {
    read_ahead<OWN_V, AHEAD>(
        [&](int i, unsigned (&v)[4]) {
          if (step(i) < V_STEPS) ldmatrix_trans(v, value_matrices(values, first, step(i)));
        },
        [&](int i, unsigned (&v)[4]) {
          if (step(i) >= V_STEPS) return;
          mma_16x8x16<Elem>(out[2 * i], weights, v[0], v[1]);
          mma_16x8x16<Elem>(out[2 * i + 1], weights, v[2], v[3]);
        });
  }

  // This lane's pair n of neighbouring outputs in a row, and the first one's column.
  static constexpr int PAIRS = 2 * OWN_V;
  __device__ float2 pair(int n, int half) const { return {out[n][2 * half], out[n][2 * half + 1]}; }
  __device__ static unsigned column(int n) { return 16 * step(n / 2) + n % 2 * 8 + threadIdx.x % 4 * 2; }
};

// Writes a warp's normalised output to the 16 rows of a tile from `first` on, or to 8 if `rows` is no more.
template <class Products, class TileType>
__device__ inline void stage_output(const Products& products, float2 normaliser, const TileType& staged,
                                    int first, int rows = 16) {
#pragma unroll
  for (int half = 0; half < 2 && 8 * half < rows; ++half) {
    const float factor = half ? normaliser.y : normaliser.x;
#pragma unroll
    for (int n = 0; n < Products::PAIRS; ++n) {
      const float pair[2] = {products.pair(n, half).x * factor, products.pair(n, half).y * factor};
      const unsigned column = products.column(n);
      if (column < V_DIM)
        store_shared(staged.at(first + 8 * half, threadIdx.x % 32 / 4, column / 8) + column % 8 * 2,
                     pack_word_saturating(pair));
    }
  }
}
