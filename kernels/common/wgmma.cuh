// Hopper's warpgroup products (sm_90a), 64 x 64 x 16 at a time, on the panels of kv/tile.cuh.
#pragma once

#include "common/ptx.cuh"

// Makes this thread's writes to shared memory visible to wgmma. A barrier must follow.
__device__ inline void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Keeps the compiler from moving uses of the accumulators across the start or the end of a batch.
template <int N>
__device__ inline void pin(float (&x)[N][4]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+f"(x[i / 4][i % 4])::"memory");
}

// Runs the products that `issue` starts, and waits for them.
template <int N, class Issue>
__device__ inline void wgmma_batch(float (&accumulators)[N][4], Issue issue) {
  pin(accumulators);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  issue();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(accumulators);
}

// An operand in a panel: 128-byte swizzle, with groups of 8 rows 1024 bytes apart.
__device__ inline unsigned long long panel_descriptor(unsigned address) {
  return (address & 0x3ffff) >> 4 | 64ull << 16 | 64ull << 32 | 1ull << 62;
}

#define WGMMA_NAME "wgmma.mma_async.sync.aligned.m64n64k16.f32." ELEM_PTX "." ELEM_PTX
#define WGMMA_RESULT                                                                                     \
  " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21," \
  " %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
#define WGMMA_FOUR(x) "+f"(x[0]), "+f"(x[1]), "+f"(x[2]), "+f"(x[3])
#define WGMMA_OPERANDS(c)                                                                                  \
  WGMMA_FOUR(c[0]), WGMMA_FOUR(c[1]), WGMMA_FOUR(c[2]), WGMMA_FOUR(c[3]), WGMMA_FOUR(c[4]), WGMMA_FOUR(c[5]), \
      WGMMA_FOUR(c[6]), WGMMA_FOUR(c[7])

// c += a b^T, where `a` and `b` each point at 16 columns of a panel's 64 rows.
__device__ inline void wgmma_rows_by_rows(float (*c)[4], unsigned a, unsigned b) {
  asm volatile(WGMMA_NAME WGMMA_RESULT " %32, %33, 1, 1, 1, 0, 0;"
               : WGMMA_OPERANDS(c)
               : "l"(panel_descriptor(a)), "l"(panel_descriptor(b)));
}

// c += a b, where `a` is in registers and `b` points at 16 whole rows of a panel.
__device__ inline void wgmma_registers_by_panel(float (*c)[4], const unsigned (&a)[4], unsigned b) {
  asm volatile(WGMMA_NAME WGMMA_RESULT " {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
               : WGMMA_OPERANDS(c)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(panel_descriptor(b)));
}
