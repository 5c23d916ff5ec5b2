// Collectives for ranks that share an address space: each rank reads the others' buffers.
// ELEM may be any number type here.
#include "common/args.cuh"

constexpr int THREADS = BLOCK_THREADS;

// 16-bit floats are summed as float.
template <class T>
__device__ T widen(T x) {
  return x;
}
__device__ float widen(Half x) { return float(x); }
__device__ float widen(BFloat16 x) { return float(x); }

// out[i] = the sum of element i of every source, in rank order.
extern "C" __global__ void __launch_bounds__(THREADS)
    sum(const __grid_constant__ Sources sources, Elem* out, long long count) {
  const long long index = 1ll * blockIdx.x * THREADS + threadIdx.x;
  if (index >= count) return;
  auto total = widen(reinterpret_cast<const Elem*>(sources.address[0])[index]);
  for (int i = 1; i < sources.count; ++i)
    total += widen(reinterpret_cast<const Elem*>(sources.address[i])[index]);
  out[index] = Elem(total);
}

// Copies `bytes` from each source, one after the other. A thread takes 16 bytes of source blockIdx.y.
extern "C" __global__ void __launch_bounds__(THREADS)
    concatenate(const __grid_constant__ Sources sources, void* out, long long bytes) {
  const long long at = (1ll * blockIdx.x * THREADS + threadIdx.x) * 16;
  const char* from = reinterpret_cast<const char*>(sources.address[blockIdx.y]) + at;
  char* to = static_cast<char*>(out) + blockIdx.y * bytes + at;
  if (at + 16 <= bytes && ((unsigned long long)from | (unsigned long long)to) % 16 == 0) {
    *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
  } else {
    for (int i = 0; i < 16 && at + i < bytes; ++i) to[i] = from[i];
  }
}
