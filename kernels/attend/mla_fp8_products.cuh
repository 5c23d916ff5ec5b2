// The two products of sm90_mla.cuh on e4m3 queries and keys. A tile stays in 8 bits, so five fit.
//
// QK runs in fp8. PV does not: wgmma takes 8-bit operands only with the keys contiguous, and its fp8 sums
// keep too few bits for a long context. So PV is transposed. The values are its left operand, which passes
// through registers and becomes float16 on the way, and a lane's accumulators have 16 query rows and 8
// columns.
#pragma once

#include "attend/mla_layout.cuh"
#include "common/minifloat.cuh"

static_assert(QK_DIM % 32 == 0, "whole steps of wgmma");
constexpr int STAGES = 5, LATENT_PANELS = 4, PANELS = ceil_div(QK_DIM, 128);
constexpr int QK_REGISTERS = 120, PV_REGISTERS = 192;
using KeyTile = Tile<SIDE, 576 / 2>;
using Weight = Half;

struct QueryRest {
  char unused[1024];  // the queries fit in registers, but the normalisers come here
};

struct QkProducts {
  static constexpr int STAGED_BYTES = QK_DIM, STEPS = QK_DIM / 32, SIGNAL_STEP = 8;
  QueryRest& rest;
  unsigned q[STEPS][4];

  __device__ void start_rest(const char*, const char*) const {}

  __device__ void load_queries(int, unsigned staged) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) ldmatrix(q[step], staged + 32 * step);
  }

  template <class Signal>
  __device__ void start(float (&dots)[SIDE / 8][4], const KeyTile& keys, Signal signal) const {
    const Operand k = Operand::of(keys);
    wgmma_start(dots, [&] {
      wgmma_e4m3_registers_by_rows<false>(dots, q[0], k);
#pragma unroll
      for (int step = 1; step < STEPS; ++step) {
        wgmma_e4m3_registers_by_rows<true>(dots, q[step], k.columns(step));
        if (step == SIGNAL_STEP) signal();
      }
    });
  }
};

// A warpgroup has four blocks of 64 columns, and a warp 16 columns of each: one vector of a key's row. Rows g
// and g + 8 of its operand are columns 2g and 2g + 1, since ldmatrix transposes pairs of bytes.
struct PvProducts {
  static constexpr int BATCH_STEPS = 4, IN_FLIGHT = 1;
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

  __device__ void start(const Panel& weights, const KeyTile& values, const float2* factors) {
    const float2 some = factors[threadIdx.x % 32];
    if (__any_sync(WHOLE_WARP, some.x != 1 || some.y != 1))
      for_own_rows(factors, [&](int n, int i, float factor) {
#pragma unroll
        for (auto& block : total) block[n][i] *= factor, block[n][2 + i] *= factor;
      });
    const Operand p = Operand::of(weights);
#pragma unroll
    for (int batch = 0; batch < 16 / BATCH_STEPS; ++batch) {
      const int block = batch % 4, first = batch / 4 * BATCH_STEPS;
      unsigned v[BATCH_STEPS][4];
#pragma unroll
      for (int step = 0; step < BATCH_STEPS; step += 2) {
        unsigned stored[4];
        ldmatrix_trans(stored, values.at(16 * (first + step), threadIdx.x % 32, own_vector(block)));
#pragma unroll
        for (int i = 0; i < 8; ++i)
          v[step + i / 4][i % 4] = e4m3_pair_to_halves(prmt(stored[i / 2], 0, 0x3120) >> i % 2 * 16);
      }
      wgmma_start(total[block], [&] {
#pragma unroll
        for (int step = 0; step < BATCH_STEPS; ++step)
          wgmma_halves_registers_by_rows(total[block], v[step], p.columns(first + step));
      });
      if (batch >= IN_FLIGHT)
        wgmma_finish<IN_FLIGHT>(total[(batch - IN_FLIGHT) % 4]);  // which frees its operands' registers
    }
  }

  __device__ void finish() { wgmma_finish(total[3]), pin(total[2]); }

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
    write_staged_rows<2 * WARPGROUP>(staged, threadIdx.x - WARPGROUP, plan, split, results);
  }
};
