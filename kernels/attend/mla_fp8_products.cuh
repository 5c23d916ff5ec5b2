// The two products of sm90_mla.cuh on e4m3 queries and keys. A tile stays in 8 bits, so five fit.
//
// wgmma takes 8-bit operands only with the keys contiguous, so PV is transposed. The values are its left
// operand, which ldmatrix transposes on its way to registers, and a lane's accumulators have 16 query rows
// and 8 columns. Sums of fp8 products keep too few bits for a long context, so each tile's is added in
// float32.
#pragma once

#include "attend/mla_layout.cuh"
#include "common/minifloat.cuh"

static_assert(QK_DIM % 32 == 0, "whole steps of wgmma");
constexpr int STAGES = 5, LATENT_PANELS = 4, PANELS = ceil_div(QK_DIM, 128);
constexpr int QK_REGISTERS = 120, PV_REGISTERS = 192;
using KeyTile = Tile<SIDE, 576 / 2>;
using Weight = E4m3;

// A lane's weights of 16 keys go side by side. ldmatrix brings the values of those keys in the same order.
__device__ inline void pack_weights(const float (&weights)[SIDE / 8][4], unsigned (&packed)[SIDE / 32][4]) {
#pragma unroll
  for (int i = 0; i < SIDE / 8; ++i) {
    const float *low = weights[i / 2 * 2] + i % 2 * 2, *high = weights[i / 2 * 2 + 1] + i % 2 * 2;
    packed[i / 4][i % 4] = prmt(to_e4m3(low[0], low[1]), to_e4m3(high[0], high[1]), 0x5410);
  }
}

// The queries' last 128 columns, which the QK warpgroup's registers have no room for.
struct QueryRest {
  char columns[Panel::BYTES];
};

struct QkProducts {
  static constexpr int STAGED_BYTES = QK_DIM, HELD_STEPS = QK_DIM / 32 - 4, SIGNAL_STEP = 8;
  QueryRest& rest;
  unsigned q[HELD_STEPS][4];

  __device__ Panel rest_panel() const { return {shared_address(rest.columns)}; }
  __device__ void start_rest(const char*, const char*) const {}

  __device__ void load_queries(int row, unsigned staged) {
#pragma unroll
    for (int step = 0; step < HELD_STEPS; ++step) ldmatrix(q[step], staged + 32 * step);
#pragma unroll
    for (int step = 0; step < 4; ++step)
      store_shared(rest_panel().at(0, row, 2 * step + threadIdx.x % 32 / 16),
                   load_shared(staged + 32 * (HELD_STEPS + step)));
  }

  template <class Signal>
  __device__ void start(float (&dots)[SIDE / 8][4], const KeyTile& keys, Signal signal) const {
    const Operand k = Operand::of(keys), q_rest = Operand::of(rest_panel());
    wgmma_start(dots, [&] {
      wgmma_e4m3_registers_by_rows<false>(dots, q[0], k);
#pragma unroll
      for (int step = 1; step < HELD_STEPS; ++step) {
        wgmma_e4m3_registers_by_rows<true>(dots, q[step], k.columns(step));
        if (step == SIGNAL_STEP) signal();
      }
#pragma unroll
      for (int step = 0; step < 4; ++step)
        wgmma_e4m3_rows_by_rows(dots, q_rest.columns(step), k.columns(HELD_STEPS + step));
    });
  }
};

// A warpgroup has four blocks of 64 columns, and a warp 16 columns of each: one vector of a key's row. Rows g
// and g + 8 of its operand are columns 2g and 2g + 1, since ldmatrix transposes pairs of bytes.
struct PvProducts {
  int half;  // of the output's columns
  float total[4][SIDE / 8][4] = {};

  __device__ unsigned own_vector(int block) const { return 16 * half + 4 * block + threadIdx.x / 32 % 4; }

  // Calls `use(n, i, factor)` for the query row 8 * n + lane % 4 * 2 + i.
  template <class Use>
  __device__ static void for_own_rows(const float2* factors, Use use) {
#pragma unroll
    for (int n = 0; n < SIDE / 8; n += 2) {
      const float4 x = reinterpret_cast<const float4*>(factors)[2 * n + threadIdx.x % 4];
      use(n, 0, x.x), use(n + 1, 0, x.y), use(n, 1, x.z), use(n + 1, 1, x.w);
    }
  }

  template <class Meanwhile>
  __device__ void add(const Panel& weights, const KeyTile& values, const float2* factors,
                      Meanwhile meanwhile) {
    const Operand p = Operand::of(weights);
    unsigned pairs[2][4];
    const auto load = [&](int block) {
#pragma unroll
      for (int step = 0; step < 2; ++step)
        ldmatrix_trans(pairs[step], values.at(32 * step, threadIdx.x % 32, own_vector(block)));
    };
    meanwhile();  // there are no registers for it later
    load(0);
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      unsigned v[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        v[i / 4][i % 4] = prmt(pairs[i / 4][i & 2], pairs[i / 4][i & 2 | 1], i % 2 ? 0x7531 : 0x6420);
      float part[SIDE / 8][4];
      wgmma_start(part, [&] {
        wgmma_e4m3_registers_by_rows<false>(part, v[0], p);
        wgmma_e4m3_registers_by_rows<true>(part, v[1], p.columns(1));
      });
      wgmma_finish(part);
      if (block < 3) load(block + 1);
      for_own_rows(factors, [&](int n, int i, float factor) {
#pragma unroll
        for (int at = i; at < 4; at += 2)
          total[block][n][at] = fmaf(total[block][n][at], factor, part[n][at]);
      });
    }
  }

  __device__ void write(unsigned stages, const float2* normalisers, bool has_keys, const Plan& plan,
                        const KvSplit& split, const Results& results) const {
    const Tile<SIDE, V_DIM> staged{stages};
    const unsigned lane = threadIdx.x % 32;
    for_own_rows(normalisers, [&](int n, int i, float factor) {
      if (!has_keys) factor = 0;
#pragma unroll
      for (int block = 0; block < 4; ++block) {
        const float pair[2] = {total[block][n][i] * factor, total[block][n][2 + i] * factor};
        store_shared(staged.at(8 * n, lane % 4 * 2 + i, 2 * own_vector(block) + lane / 16) + lane / 4 % 4 * 4,
                     pack_word_saturating(pair));
      }
    });
    named_barrier_sync(PV_BARRIER, 2 * WARPGROUP);
    write_staged_rows<2 * WARPGROUP, SIDE>(staged, 0, threadIdx.x - WARPGROUP, {results, plan, split});
  }
};
