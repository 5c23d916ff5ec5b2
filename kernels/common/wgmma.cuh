// Hopper's warpgroup products (sm_90a), on the panels of kv/tile.cuh. Each is 64 rows by 16 deep.
//
// Accumulators are laid out as common/fragments.cuh says. With KEEP false they are overwritten.
#pragma once

#include "common/hopper.cuh"

constexpr int WARPGROUP = 128;

// This thread's warp and warpgroup, in a way that shows the compiler that a warp agrees on them.
__device__ inline int warp_index() { return __shfl_sync(WHOLE_WARP, thread_index() / 32, 0); }
__device__ inline int warpgroup_index() { return warp_index() / 4; }

// Keeps the compiler from moving uses of the accumulators across the start or the end of a batch.
template <int N>
__device__ inline void pin(float (&x)[N][4]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+f"(x[i / 4][i % 4])::"memory");
}

// Starts the products that `issue` names, as one batch.
template <int N, class Issue>
__device__ inline void wgmma_start(float (&accumulators)[N][4], Issue issue) {
  pin(accumulators);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  issue();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all batches but the LATER last ones.
template <int LATER = 0, int N>
__device__ inline void wgmma_finish(float (&accumulators)[N][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
  pin(accumulators);
}

// A tile in shared memory, as products take it: with the 128-byte swizzle, and groups of 8 rows 1024 bytes
// apart. Describe a tile once. A step along it is then one addition, which keeps up with the tensor cores.
struct Operand {
  unsigned word;
  int panel_bytes;

  template <class TileType>
  __device__ static Operand of(const TileType& tile) {
    return {(tile.base & 0x3ffff) >> 4 | TileType::PANEL_BYTES / 16 << 16, TileType::PANEL_BYTES};
  }

  // From column, or row, 16 * step on.
  __device__ Operand columns(int step) const { return after(step / 4 * panel_bytes + step % 4 * 32); }
  __device__ Operand rows(int step) const { return after(step * 16 * 128); }
  __device__ Operand after(int bytes) const { return {word + bytes / 16, panel_bytes}; }

  __device__ unsigned long long descriptor() const {
    unsigned long long both;
    asm("mov.b64 %0, {%1, 0x40000040};" : "=l"(both) : "r"(word));
    return both;
  }
};

// ELEM_PTX is the element type's name in PTX, as a string.
#define WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." ELEM_PTX "." ELEM_PTX
#define FIRST_32                                                           \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SECOND_32                                                                    \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SECOND_64                                                                                \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "             \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "             \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define READ_4(x) "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
#define TIE_4(x) "+f"(x[0]), "+f"(x[1]), "+f"(x[2]), "+f"(x[3])
#define TIE_16(c) TIE_4((c)[0]), TIE_4((c)[1]), TIE_4((c)[2]), TIE_4((c)[3])
#define TIE_32(c) TIE_16(c), TIE_16(c + 4)
#define TIE_64(c) TIE_32(c), TIE_32(c + 8)

// c (+)= a b^T, where `a` points at 16 columns of a panel's 64 rows and `b` at those of 8 * N rows.
template <bool KEEP, int N>
__device__ inline void wgmma_rows_by_rows(float (&c)[N][4], Operand a, Operand b) {
  static_assert(N == 8 || N == 16, "64 or 128 columns");
  if constexpr (N == 8) {
    asm volatile(WGMMA(64) " {" FIRST_32 "}, %32, %33, %34, 1, 1, 0, 0;"
                 : TIE_32(c)
                 : "l"(a.descriptor()), "l"(b.descriptor()), "n"(int(KEEP)));
  } else {
    asm volatile(WGMMA(128) " {" FIRST_32 ", " SECOND_32 "}, %64, %65, %66, 1, 1, 0, 0;"
                 : TIE_64(c)
                 : "l"(a.descriptor()), "l"(b.descriptor()), "n"(int(KEEP)));
  }
}

// The same with `a` in registers, for 64 rows of `b`.
template <bool KEEP>
__device__ inline void wgmma_registers_by_rows(float (&c)[8][4], const unsigned (&a)[4], Operand b) {
  asm volatile(WGMMA(64) " {" FIRST_32 "}, {%32, %33, %34, %35}, %36, %37, 1, 1, 0;"
               : TIE_32(c)
               : READ_4(a), "l"(b.descriptor()), "n"(int(KEEP)));
}

// The same two products for 32 columns of e4m3.
__device__ inline void wgmma_e4m3_rows_by_rows(float (&c)[8][4], Operand a, Operand b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {" FIRST_32 "}, %32, %33, 1, 1, 1;"
               : TIE_32(c)
               : "l"(a.descriptor()), "l"(b.descriptor()));
}

template <bool KEEP>
__device__ inline void wgmma_e4m3_registers_by_rows(float (&c)[8][4], const unsigned (&a)[4], Operand b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {" FIRST_32
               "}, {%32, %33, %34, %35}, %36, %37, 1, 1;"
               : TIE_32(c)
               : READ_4(a), "l"(b.descriptor()), "n"(int(KEEP)));
}

// c += a b, where `b` points at 16 whole rows of PANELS panels.
template <int PANELS>
__device__ inline void wgmma_registers_by_panels(float (*c)[4], const unsigned (&a)[4], Operand b) {
  if constexpr (PANELS == 1) {
    asm volatile(WGMMA(64) " {" FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : TIE_32(c)
                 : READ_4(a), "l"(b.descriptor()));
  } else if constexpr (PANELS == 4) {
    asm volatile(WGMMA(256) " {" FIRST_32 ", " SECOND_32 ", " SECOND_64
                            "}, {%128, %129, %130, %131}, %132, 1, 1, 1, 1;"
                 : TIE_64(c), TIE_64(c + 16)
                 : READ_4(a), "l"(b.descriptor()));
  } else {
    asm volatile(WGMMA(128) " {" FIRST_32 ", " SECOND_32 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : TIE_64(c)
                 : READ_4(a), "l"(b.descriptor()));
    if constexpr (PANELS > 2) wgmma_registers_by_panels<PANELS - 2>(c + 16, a, b.columns(8));
  }
}

// c += a b, where `a` points at 16 columns of a panel and `b` at 16 whole rows of four panels of 64 rows.
__device__ inline void wgmma_rows_by_panels(float (&c)[32][4], Operand a, Operand b) {
  asm volatile(WGMMA(256) " {" FIRST_32 ", " SECOND_32 ", " SECOND_64 "}, %128, %129, 1, 1, 1, 0, 1;"
               : TIE_64(c), TIE_64(c + 16)
               : "l"(a.descriptor()), "l"(b.descriptor()));
}

// 64 rows of 16 columns with no padding: the first vector of every row, then the second.
struct Strip {
  uint4 vectors[2][64];
};

// c += a b^T, where `b` points at 16 columns of a panel's 64 rows.
__device__ inline void wgmma_strip_by_rows(float (&c)[8][4], const Strip& a, Operand b) {
  // No swizzle: the two halves are 1024 bytes apart, and groups of 8 rows 128.
  const unsigned long long strip = (shared_address(&a) & 0x3ffff) >> 4 | 64ull << 16 | 8ull << 32;
  asm volatile(WGMMA(64) " {" FIRST_32 "}, %32, %33, 1, 1, 1, 0, 0;"
               : TIE_32(c)
               : "l"(strip), "l"(b.descriptor()));
}

// c (+)= a b^T, where `b` points at two 8 x 8 matrices with no swizzle: 16 columns of 8 rows. Each next 8 of
// its 64 rows are PITCH bytes on.
template <bool KEEP, int PITCH>
__device__ inline void wgmma_registers_by_matrices(float (&c)[8][4], const unsigned (&a)[4], const void* b) {
  const unsigned long long matrices = (shared_address(b) & 0x3ffff) >> 4 | 8ull << 16 | PITCH / 16ull << 32;
  asm volatile(WGMMA(64) " {" FIRST_32 "}, {%32, %33, %34, %35}, %36, %37, 1, 1, 0;"
               : TIE_32(c)
               : READ_4(a), "l"(matrices), "n"(int(KEEP)));
}
