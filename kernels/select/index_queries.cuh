// An indexer's queries as the caller gives them, and as the tensor cores take them.
//
// Defines: DIM (a multiple of 32), HELD_HEADS (16, 32 or 64).
#pragma once

#include "common/args.cuh"
#include "common/minifloat.cuh"

// A lane has 16 neighbouring columns at a time, a block, and UNITS neighbouring blocks of every head and key.
// That only reorders each dot product.
constexpr int PADDED_DIM = round_up(DIM, 64), UNITS = PADDED_DIM / 64, STEPS = PADDED_DIM / 16;

// A pass over the keys takes this many heads of a query. Heads that only fill the last pass are zeros.
constexpr int HELD_GROUPS = HELD_HEADS / 8;
__device__ inline int head_groups(int heads) { return round_up(heads, HELD_HEADS) / 8; }

// The 16 * BLOCKS values from `column` on. Those of a head or a column that does not exist are 0.
template <int BLOCKS>
__device__ inline void load_blocks(const IndexQueries& q, int row, int head, int column,
                                   float (&x)[16 * BLOCKS]) {
  const auto load = [&](auto from, auto widen) {
    constexpr int COUNT = decltype(from)::COUNT;
    uint4 vectors[16 * BLOCKS / COUNT];  // all are asked for before any is used
#pragma unroll
    for (int i = 0; i < 16 * BLOCKS; i += COUNT) vectors[i / COUNT] = from.load(column + i);
#pragma unroll
    for (int i = 0; i < 16 * BLOCKS; i += COUNT) widen(vectors[i / COUNT], x + i);
  };
  const int dim = head < q.heads ? DIM : 0;
  if (q.is_fp8) {
    load(row_of<unsigned char>(q.values, dim, row, head), [](uint4 v, float* to) {
      from_e4m3(v.x, to), from_e4m3(v.y, to + 4), from_e4m3(v.z, to + 8), from_e4m3(v.w, to + 12);
    });
  } else {
    load(row_of(q.values, dim, row, head),
         [](uint4 v, float* to) { unpack(v, reinterpret_cast<float (&)[VEC]>(*to)); });
  }
}

// Eight heads in float16, whatever the queries' type: keys widen to that in one instruction. Each head is
// scaled by a power of two to the top of float16's range, which keeps all its bits down to 2**-28 of its
// largest value, and its weight makes up for that.
struct alignas(128) HeadGroup {
  unsigned matrices[STEPS][2][32];  // of 8 heads by 8 columns, as both mma.sync and wgmma take them
  float weights[8];
};
static_assert(sizeof(HeadGroup) == 8 * (2 * PADDED_DIM + 16), "the host allocates these");
