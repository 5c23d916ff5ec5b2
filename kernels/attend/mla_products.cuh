// The two products of sm90_mla.cuh on 16-bit elements.
//
// The QK warpgroup keeps the queries' latent part in registers, which leaves shared memory room for three
// tiles.
#pragma once

#include "attend/mla_layout.cuh"

constexpr int STAGES = 3, LATENT_PANELS = 8, PANELS = ceil_div(QK_DIM, 64);
constexpr int QK_REGISTERS = 184, PV_REGISTERS = 160;
using KeyTile = Tile<SIDE, 576>;
using Weight = Elem;

// What the QK warpgroup's registers have no room for.
struct QueryRest {
  char rope[Panel::BYTES];
  Strip latent;
};

struct QkProducts {
  static constexpr int STAGED_BYTES = V_DIM * sizeof(Elem);  // of a query, on their way to registers
  // The PV warpgroups need 160 registers, which leaves QK one step short of holding the whole latent part.
  static constexpr int HELD_STEPS = V_DIM / 16 - 1;
  static constexpr int SIGNAL_STEP = 28;  // late enough that the PV products queue behind all QK products
  QueryRest& rest;
  unsigned q[HELD_STEPS][4];

  __device__ Tile<SIDE, QK_DIM - V_DIM> rope() const { return {shared_address(rest.rope)}; }

  // A lane has the address of row `lane % 16` of the warp's 16.
  __device__ void start_rest(const char* query, const char* any_address) const {
    rope().fill(first_row(), query ? query + STAGED_BYTES : nullptr, 0, any_address);
    cp_async_commit();
  }

  __device__ void load_queries(int row, unsigned staged) {
#pragma unroll
    for (int step = 0; step < HELD_STEPS; ++step) ldmatrix(q[step], staged + 32 * step);
    rest.latent.vectors[threadIdx.x % 32 / 16][row] = load_shared(staged + 32 * HELD_STEPS);
    cp_async_wait<0>();
  }

  template <class Signal>
  __device__ void start(float (&dots)[SIDE / 8][4], const KeyTile& keys, Signal signal) const {
    const Operand k = Operand::of(keys), q_rope = Operand::of(rope());
    wgmma_start(dots, [&] {
      wgmma_registers_by_rows<false>(dots, q[0], k);
#pragma unroll
      for (int step = 1; step < HELD_STEPS; ++step) {
        wgmma_registers_by_rows<true>(dots, q[step], k.columns(step));
        if (step == SIGNAL_STEP) signal();
      }
      wgmma_strip_by_rows(dots, rest.latent, k.columns(HELD_STEPS));
#pragma unroll
      for (int step = 0; step < ceil_div(QK_DIM - V_DIM, 16); ++step)
        wgmma_rows_by_rows<true>(dots, q_rope.columns(step), k.columns(V_DIM / 16 + step));
    });
  }
};

// `factors` has an entry for each pair of rows r and r + 8 that a lane of the QK warpgroup holds.
struct PvProducts {
  int half;  // of the output's columns
  float total[V_DIM / 16][4] = {};

  __device__ int own_panels() const { return half * LATENT_PANELS / 2 * Panel::BYTES; }

  template <class Meanwhile>
  __device__ void add(const Panel& weights, const KeyTile& values, const float2* factors,
                      Meanwhile meanwhile) {
    const Operand p = Operand::of(weights), v = Operand::of(values).after(own_panels());
    rescale(total, factors[threadIdx.x % WARPGROUP / 4]);
    wgmma_start(total, [&] {
#pragma unroll
      for (int n = 0; n < SIDE / 16; ++n) wgmma_rows_by_panels(total, p.columns(n), v.rows(n));
    });
    meanwhile();
    wgmma_finish(total);
  }

  // `stages` are free. Without keys, `normalisers` may hold anything.
  __device__ void write(unsigned stages, const float2* normalisers, bool has_keys, const Plan& plan,
                        const KvSplit& split, const Results& results) const {
    const int row = warp_index() % 4 * 16;  // were it to seem divergent, the main loop would be too
    const float2 normaliser = has_keys ? normalisers[thread_index() % WARPGROUP / 4] : float2{};
    write_output<V_DIM / 2 / VEC>(total, normaliser, KeyTile{stages + own_panels()}, row, row,
                                  half * V_DIM / 2, plan, split, results);
  }
};
