// Ordinary kernels that stand around what is measured. None uses PDL.

// gridDim.y copies of `bytes` bytes, one after the other.
extern "C" __global__ void spread(const char* from, char* to, long long bytes) {
  const long long at = (1ll * blockIdx.x * blockDim.x + threadIdx.x) * 16;
  to += blockIdx.y * bytes;
  if (bytes % 16 == 0) {
    if (at < bytes) *(uint4*)(to + at) = *(const uint4*)(from + at);
  } else {
    for (int i = 0; i < 16 && at + i < bytes; ++i) to[at + i] = from[at + i];
  }
}

// The sum of `parts` 16-bit arrays of `vectors` vectors each.
template <bool FP16>
__device__ void fold(const uint4* __restrict__ from, uint4* to, long long vectors, long long parts) {
  const long long at = 1ll * blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= vectors) return;
  float sums[8] = {};
#pragma unroll 8
  for (int part = 0; part < parts; ++part) {
    const uint4 v = from[part * vectors + at];
    const unsigned words[4] = {v.x, v.y, v.z, v.w};
    for (int i = 0; i < 8; ++i) {
      float x = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
      if (FP16) asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)(words[i / 2] >> i % 2 * 16)));
      sums[i] += x;
    }
  }
  unsigned words[4];
  for (int i = 0; i < 4; ++i) {
    if (FP16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(words[i]) : "f"(sums[2 * i + 1]), "f"(sums[2 * i]));
    if (!FP16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words[i]) : "f"(sums[2 * i + 1]), "f"(sums[2 * i]));
  }
  to[at] = {words[0], words[1], words[2], words[3]};
}

extern "C" __global__ void fold_bf16(const uint4* from, uint4* to, long long vectors, long long parts) {
  fold<false>(from, to, vectors, parts);
}

extern "C" __global__ void fold_fp16(const uint4* from, uint4* to, long long vectors, long long parts) {
  fold<true>(from, to, vectors, parts);
}

// Normal random numbers: a hash of the index, then the Box-Muller transform.
extern "C" __global__ void normal(float* to, long long count, long long seed, double spread) {
  const long long at = 1ll * blockIdx.x * blockDim.x + threadIdx.x;
  unsigned long long x = at + (seed + 1 << 40);
  for (int i = 0; i < 3; ++i) x = (x ^ x >> 29) * 0x9e3779b97f4a7c15ull;
  const float radius = sqrtf(-2 * logf(((x >> 40) + 1) / 16777216.f)),
              turn = (x >> 16 & 0xffffff) / 8388608.f;
  if (at < count) to[at] = float(spread) * radius * cospif(turn);
}

// Reads 8 vectors a thread, and writes next to nothing.
extern "C" __global__ void read_only(const uint4* __restrict__ from, unsigned* to) {
  from += 8ll * blockIdx.x * blockDim.x + threadIdx.x;
  unsigned mix = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint4 v = from[i * blockDim.x];
    mix ^= v.x ^ v.y ^ v.z ^ v.w;
  }
  if (mix == 0x12345678) *to = mix;
}

// The plainest exchange over peer memory: block p pushes `vectors` vectors to rank p, raises a flag there,
// and waits for rank p's. Nothing is merged or even read. It gives up after a second.
extern "C" __global__ void push_flag_wait(const uint4* from, uint4* const* buffers, unsigned* const* flags,
                                          unsigned* epochs, long long vectors, long long rank,
                                          unsigned* gave_up) {
  const int peer = blockIdx.x;
  const unsigned epoch = epochs[peer] + 1;
  uint4* to = buffers[peer] + (epoch % 2 * gridDim.x + rank) * vectors;
  for (int i = threadIdx.x; i < vectors; i += blockDim.x) to[i] = from[peer * vectors + i];
  __syncthreads();
  if (threadIdx.x) return;
  epochs[peer] = epoch;
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(flags[peer] + rank), "r"(epoch) : "memory");
  const long long start = clock64();
  for (unsigned seen = 0, tries = 1; seen < epoch; ++tries) {
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(seen) : "l"(flags[rank] + peer) : "memory");
    if (tries % 1024 == 0 && (*(volatile unsigned*)gave_up || clock64() - start > 2000000000)) {
      *gave_up = 1;
      return;
    }
  }
}

// Waits, and then notes the GPU's clock in nanoseconds.
extern "C" __global__ void stamp(long long* time, long long wait_ns) {
  long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < wait_ns);
  *time = now;
}
