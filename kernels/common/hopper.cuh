// Hopper's barriers, its tensor copy engine and its register budgets (sm_90a).
#pragma once

#include "common/args.cuh"
#include "common/ptx.cuh"

// A barrier in shared memory. It goes through phases, and a waiter names a phase by its parity.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives, and makes the phase also wait for this many bytes of copies.
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Only this block's own warps and copies are waited for, so running out of tries is a bug: it traps.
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

  __device__ bool has_passed(unsigned phase) const {
    unsigned passed;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, 1, 0, done; }"
        : "=r"(passed)
        : "r"(address()), "r"(phase % 2)
        : "memory");
    return passed;
  }

  __device__ unsigned address() const { return shared_address(&state); }

 private:
  unsigned long long state;
};

// Orders this thread's ordinary accesses to shared memory before those of wgmma and the copy engine.
// A barrier must follow.
__device__ inline void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Numbered barriers for some of a block's warps. Number 0 is __syncthreads.
__device__ inline void meet(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

__device__ inline void pass_by(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// A warpgroup changes its registers per thread.
template <int COUNT>
__device__ inline void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
__device__ inline void yield_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Copies the box at `at` to shared memory. What lies outside the tensor becomes zeros.
__device__ inline void copy_box(unsigned to, const TensorMap& map, int4 at, const Barrier& landed,
                                unsigned long long policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(landed.address()), "l"(policy)
      : "memory");
}

__device__ inline void prefetch_box(const TensorMap& map, int4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at.x),
               "r"(at.y), "r"(at.z), "r"(at.w)
               : "memory");
}
