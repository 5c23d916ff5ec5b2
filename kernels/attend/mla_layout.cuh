// What sm90_mla.cuh and its products agree on.
#pragma once

#include "attend/output.cuh"
#include "common/wgmma.cuh"

static_assert(V_DIM == 512 && QK_DIM >= 512 && QK_DIM <= 576, "a latent of 512, and a rope part of up to 64");
constexpr int SIDE = 64;                       // query rows, and keys in a tile
constexpr int QK_BARRIER = 1, PV_BARRIER = 2;  // numbers
using Panel = Tile<SIDE, 64>;

// The first of a warp's 16 query rows.
__device__ inline int first_row() { return threadIdx.x % WARPGROUP / 32 * 16; }
