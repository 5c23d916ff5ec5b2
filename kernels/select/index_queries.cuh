// An indexer's queries as the caller gives them, and as the tensor cores take them.
//
// Defines: DIM (a multiple of 32), HELD_TILES.
#pragma once

#include "common/args.cuh"
#include "common/minifloat.cuh"

// A lane has 16 neighbouring columns at a time, a block, and UNITS neighbouring blocks of every head and key.
// That only reorders each dot product.
constexpr int PADDED_DIM = round_up(DIM, 64), UNITS = PADDED_DIM / 64, STEPS = PADDED_DIM / 16;

// Heads come in tiles of 16, the rows of one product, and a warp holds HELD_TILES of those in registers.
__device__ inline int head_tiles(int heads) { return round_up(ceil_div(heads, 16), HELD_TILES); }

// The 16 values from `column` on. Those of a head or a column that does not exist are 0.
__device__ inline void load_block(const IndexQueries& q, int row, int head, int column, float (&x)[16]) {
  const int dim = head < q.heads ? DIM : 0;
  if (q.is_fp8) {
    const uint4 bytes = row_of<unsigned char>(q.values, dim, row, head).load(column);
    from_e4m3(bytes.x, x), from_e4m3(bytes.y, x + 4), from_e4m3(bytes.z, x + 8), from_e4m3(bytes.w, x + 12);
    return;
  }
#pragma unroll
  for (int i = 0; i < 16; i += VEC)
    unpack(row_of(q.values, dim, row, head).load(column + i), reinterpret_cast<float (&)[VEC]>(x[i]));
}

// One tile of heads as the left operands of mma.sync, in float16 whatever the queries' type: keys widen to
// that in one instruction. Each head is scaled by a power of two to the top of float16's range, which keeps
// all its bits down to 2**-28 of its largest value, and its weight makes up for that.
struct HeadTile {
  uint4 fragments[STEPS][32];
  float2 weights[8];  // of heads i and i + 8
};
static_assert(sizeof(HeadTile) == 16 * (2 * PADDED_DIM + 4), "the host allocates these");
