// Hopper's mbarriers, clusters, TMA (the tensor memory accelerator) and register budgets (sm_90a).
#pragma once

#include "common/args.cuh"
#include "common/ptx.cuh"

// This block's place in its cluster. A launch without clusters has clusters of one.
__device__ inline int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// A barrier for all threads of the cluster. It publishes writes only within each block.
__device__ inline void cluster_sync() {
  asm volatile("barrier.sync 0;" ::: "memory");
  if (CLUSTER > 1)
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Lets the next cluster barrier publish the barriers that this thread has initialised.
__device__ inline void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A barrier in shared memory. It goes through phases, and a waiter names a phase by its parity.
class Mbarrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // The condition is no branch, so it may stand among the products of a batch.
  __device__ void arrive(bool wanted = true) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                     address()),
                 "r"(unsigned(wanted))
                 : "memory");
  }

  // Arrives at the same barrier in another CTA of the cluster.
  __device__ void arrive_in_cta(int rank) {
    asm volatile(
        "{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::
            "r"(address()),
        "r"(rank)
        : "memory");
  }

  // Arrives, and makes the phase also wait for this many bytes of copies.
  __device__ void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Makes the phase also wait for the cp.async that this thread has started.
  __device__ void expect_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Only this cluster's own warps and copies are waited for, so running out of tries is a bug: it traps.
  __device__ void wait(unsigned phase) const {
    asm volatile(
        "{ .reg .pred done; .reg .u32 tries;\n"
        "  mov.u32 tries, 0;\n"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @done bra DONE;\n"
        "  add.u32 tries, tries, 1;\n"
        "  setp.lt.u32 done, tries, 0x4000000;\n"
        "  @done bra AGAIN;\n"
        "  trap;\n"
        "DONE: }" ::"r"(address()),
        "r"(phase % 2)
        : "memory");
  }

  __device__ unsigned address() const { return shared_address(&state); }

 private:
  unsigned long long state;
};

// Orders ordinary accesses to shared memory before those of wgmma and TMA. It goes on either side of the
// barrier between the two: before it in the threads that made the accesses, or after it in those that waited.
__device__ inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A warpgroup changes its registers per thread, from the 168 that each of a CTA's three starts with.
template <int COUNT>
__device__ inline void setmaxnreg() {
  if constexpr (COUNT > 168) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  if constexpr (COUNT < 168) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Copies the box at `at` to the shared memory of all BLOCKS blocks of the cluster, and tells each one's
// `landed`. What lies outside the tensor becomes zeros.
template <int BLOCKS>
__device__ inline void tma_load_4d(unsigned to, const TensorMap& map, int4 at, const Mbarrier& landed,
                                   unsigned long long policy) {
#define TMA_LOAD(MULTICAST, MASK)                                                                      \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" MULTICAST \
               ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], " MASK "%8;" ::"r"(to),            \
               "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(landed.address()),           \
               "h"(short((1 << BLOCKS) - 1)), "l"(policy)                                              \
               : "memory")
  if constexpr (BLOCKS == 1) {
    TMA_LOAD("", "");
  } else {
    TMA_LOAD(".multicast::cluster", "%7, ");
  }
#undef TMA_LOAD
}

// Copies contiguous bytes to shared memory. Addresses and count are multiples of 16.
__device__ inline void tma_load_1d(unsigned to, const void* from, int count, const Mbarrier& landed,
                                   unsigned long long policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(count), "r"(landed.address()), "l"(policy)
      : "memory");
}

__device__ inline void prefetch_bytes_to_l2(const void* from, int count) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(count) : "memory");
}

__device__ inline void tma_prefetch_4d(const TensorMap& map, int4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at.x),
               "r"(at.y), "r"(at.z), "r"(at.w)
               : "memory");
}
