// An indexer's keys in shared memory, as they are stored, and their way from there to the tensor cores.
#pragma once

#include "kv/widen.cuh"
#include "select/index_keys.cuh"
#include "select/index_queries.cuh"

static_assert(IS_HALF<Elem>, "keys widen to float16");
constexpr int BLOCK_BYTES = MXFP4 ? 8 : 16, VALUE_BYTES = DIM / 16 * BLOCK_BYTES,
              SCALE_BYTES = MXFP4 ? DIM / 32 : 4;

// The scales also move each row on to other banks.
struct alignas(16) KeyRow {
  static constexpr int VECTORS = STEPS * BLOCK_BYTES / 16;
  // MXFP4's scales may lie outside float16's range, so a key's largest becomes 2**LIFT, and `scale` undoes
  // that.
  static constexpr int LIFT = 12;
  uint4 values[VECTORS];
  unsigned scales[4];

  // A warp starts to copy 32 rows, from this one on. Lane i has key i. One that does not exist gets the
  // values at `any_row`, and a scale of 0. Bytes that are not `aligned` for cp.async are copied one by one.
  __device__ void fill(const IndexKey& key, bool aligned, char* any_row, unsigned long long policy) {
    const unsigned lane = threadIdx.x % 32;
    char* own = key.values ? key.values : any_row;
    if (!aligned) {
#pragma unroll 1
      for (int vector = 0; vector < VECTORS; ++vector)
        this[lane].values[vector] = RowOf<char>{own, 1, VALUE_BYTES}.load(16 * vector);
    } else {
#pragma unroll
      for (int i = 0; i < VECTORS; ++i) {
        const unsigned row = (32 * i + lane) / VECTORS, vector = (32 * i + lane) % VECTORS;
        const char* from = (const char*)__shfl_sync(WHOLE_WARP, (long long)own, row);
        const bool wanted = DIM == PADDED_DIM || 16 * vector < VALUE_BYTES;
        cp_async(shared_address(&this[row].values[vector]), from + (wanted ? 16 * vector : 0), wanted,
                 policy);
      }
    }
    if (!aligned || SCALE_BYTES % 4) {
      *reinterpret_cast<uint4*>(this[lane].scales) =
          RowOf<char>{key.scales, 1, key.scales ? SCALE_BYTES : 0}.load(0);
    } else {
#pragma unroll
      for (int at = 0; at < SCALE_BYTES; at += 4)
        cp_async_word(shared_address(this[lane].scales) + at, key.scales ? key.scales + at : any_row,
                      key.scales);
    }
  }

  // Then it commutes with relu. Only another writer's scale can be negative.
  __device__ void make_scale_positive() {
    if (MXFP4 || int(scales[0]) >= 0) return;
    scales[0] ^= 1u << 31;
#pragma unroll 1
    for (int i = 0; i < 4 * VECTORS; ++i) reinterpret_cast<unsigned*>(values)[i] ^= 0x80808080;
  }

  // What multiplies a score of the widened key.
  __device__ float scale() const {
    return MXFP4 ? from_e8m0(top_exponent()) * power_of_two(-LIFT) : __uint_as_float(scales[0]);
  }

  // This lane's quarter of the key, in pairs.
  __device__ void widen(unsigned (&words)[STEPS][2]) const {
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit)
      reinterpret_cast<Block&>(words[4 * unit]) = widen_block(threadIdx.x % 4 * UNITS + unit);
  }

 private:
  __device__ Block widen_block(int block) const {
    if (MXFP4) {
      const int exponent = reinterpret_cast<const unsigned char*>(scales)[block / 2] - top_exponent();
      return widen_e2m1(reinterpret_cast<const uint2*>(values)[block],
                        power_of_two(max(exponent + LIFT, -126)));
    }
    return widen_e4m3(values[block]);
  }

  __device__ int top_exponent() const {
    int top = 0;
#pragma unroll
    for (int i = 0; i < SCALE_BYTES; ++i) top = max(top, scales[i / 4] >> i % 4 * 8 & 255);
    return top;
  }
};
