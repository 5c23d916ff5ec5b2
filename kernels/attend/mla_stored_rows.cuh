// Brings a warp's 8 rows of an MLA tile from the cache's format to elements. `own` is the tile from the first
// of them on. Lane i has the address of row i % 8 as `from`, which is null if the row is to be zeros.
//
// Addresses are worked out anew for each tile, from thread_index(): there are no registers to keep them.
// Rows are the first to leave L2, or they would push this kernel's own code out of it.
#pragma once

#include "attend/sm90_mla.cuh"
#include "kv/format.cuh"
#include "kv/widen.cuh"

// Starts the copies of BYTES from byte `first` of each row, to the panels from `panel` on.
template <int BYTES>
__device__ inline void copy_panels(const KeyTile& own, int panel, const char* from, int first,
                                   const char* any_address) {
  const unsigned lane = thread_index() % 32;
#pragma unroll
  for (int pass = 0; pass < 2; ++pass) {
    const int row = 4 * pass + lane / 8;
    const char* source = (const char*)__shfl_sync(WHOLE_WARP, (long long)from, row);
#pragma unroll
    for (int i = 0; i < ceil_div(BYTES, 128); ++i) {
      const int at = 128 * i + lane % 8 * 16;
      const bool wanted = source && at < BYTES;
      cp_async(own.at(0, row, lane % 8) + (panel + i) * Panel::BYTES,
               wanted ? source + first + at : any_address, wanted, l2_policy(true));
    }
  }
}

#if FORMAT == PLAIN
__device__ inline void start_rows(const KeyTile& own, const char* from, const char* any_address) {
  copy_panels<QK_DIM * sizeof(Elem)>(own, 0, from, 0, any_address);
}

__device__ inline void finish_rows(const KeyTile&) {}
#elif FORMAT == FP8 || FORMAT == FP8_DS_MLA
// Rows are widened in place. Row i's latent lands in panel i, where rows 4 to 7 will be, and its scales in
// the first row of the first panel. Copies to scattered vectors would be four times slower.
__device__ inline unsigned stored_latent(const KeyTile& own, int row) {
  return own.base + row * Panel::BYTES + 512;
}

__device__ inline void start_rows(const KeyTile& own, const char* from, const char* any_address) {
  const unsigned lane = thread_index() % 32, existing = __ballot_sync(WHOLE_WARP, from != nullptr);
  const char* readable = from ? from : any_address;
#pragma unroll
  for (int row = 0; row < 8; ++row) {
    const char* source = (const char*)__shfl_sync(WHOLE_WARP, (long long)readable, row);
    cp_async(stored_latent(own, row) + 16 * lane, source + 16 * lane, existing >> row & 1, l2_policy(true));
  }
  if (FORMAT == FP8_DS_MLA && lane < 8)
    cp_async(own.base + 16 * lane, readable + V_DIM, from, l2_policy(true));
  if (FORMAT == FP8) copy_panels<QK_DIM - V_DIM>(own, LATENT_PANELS, from, V_DIM, any_address);
  if (FORMAT == FP8_DS_MLA) copy_panels<128>(own, LATENT_PANELS, from, V_DIM + 16, any_address);
}

// A step takes half the latent of two rows. Of 8 lanes, four have 64 bytes of each, which lie in other banks
// before and after. In this order, with each step loaded before the one ahead of it is stored, nothing is
// overwritten too soon.
__device__ inline void widen_latent(const KeyTile& own, unsigned lane) {
  const auto pair = [](int step) { return step / 4 * 2 + step % 2; };
  const auto half = [](int step) { return step / 2 % 2; };
  const unsigned row = lane / 4 % 2, chunk = lane / 8 * 4 + lane % 4 ^ 4 * row;
  const unsigned first_from = stored_latent(own, row) + 16 * chunk, first_to = own.at(0, row, 2 * chunk);
  // Lane i has the scale of row i / 4 and block i % 4.
  const float scales = FORMAT == FP8 ? 1 : __uint_as_float(load_shared_word(own.base + 4 * lane));
  const bool quick = FORMAT == FP8 || __all_sync(WHOLE_WARP, widens_quickly(scales));
  uint4 next = load_shared(first_from);
  const auto take = [&](int step, auto factors, auto write) {
    const uint4 stored = next;
    if (step < 7) next = load_shared(first_from + 2 * pair(step + 1) * Panel::BYTES + 256 * half(step + 1));
    __syncwarp();
    if (FORMAT != FP8)
      factors = __shfl_sync(WHOLE_WARP, factors, 4 * row + lane / 16 + 8 * pair(step) + 2 * half(step));
    write((first_to ^ 32 * pair(step)) + 256 * pair(step) + 4 * half(step) * Panel::BYTES, stored, factors);
  };
  if (quick) {
    const unsigned factors = quick_factors(scales);
#pragma unroll
    for (int step = 0; step < 8; ++step) take(step, factors, widen_quickly);
  } else {
#pragma unroll 1
    for (int step = 0; step < 8; ++step) take(step, scales, widen);
  }
}

// Call it once this thread's asynchronous copies are done.
__device__ inline void finish_rows(const KeyTile& own) {
  const unsigned lane = thread_index() % 32;
  __syncwarp();
  widen_latent(own, lane);
  if (FORMAT == FP8 && QK_DIM > V_DIM) {
    const uint4 stored = load_shared(own.at(0, lane / 4, V_DIM / VEC + lane % 4));
    __syncwarp();
    widen_quickly(own.at(0, lane / 4, V_DIM / VEC + lane % 4 * 2), stored, quick_factors(1));
  }
#pragma unroll
  for (int pass = 0; FORMAT == FP8_DS_MLA && IS_HALF<Elem> && pass < 2; ++pass) {
    const unsigned at = own.at(0, 4 * pass + lane / 8, V_DIM / VEC + lane % 8);
    float x[VEC];
    unpack<BFloat16>(load_shared(at), x);
    store_shared(at, pack_saturating(x));
  }
}
#else
#error "this kernel does not take this cache format"
#endif
