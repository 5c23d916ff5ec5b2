// Inputs for one replay of the direct exchange or of a layer, and the check of its outputs, all made on the
// device.
//
// In step s, rank r's value at (row, column) is a small whole number that depends on all four. Some shards
// are empty and hold NaN; the others have LSE 0, so the merged output is the plain mean of their values.
#include <cuda_fp16.h>

__device__ unsigned mix(unsigned a, unsigned b, unsigned c, unsigned d) {
  unsigned x = a * 0x9e3779b1u + b * 0x85ebca77u + c * 0xc2b2ae3du + d * 0x27d4eb2fu;
  x = (x ^ x >> 15) * 0x2c1b3c6du;
  return x ^ x >> 13;
}

__device__ float value(unsigned step, int rank, int row, int column) {
  return mix(step, rank, row, column) % 1024;
}
__device__ int length(unsigned step, int rank, int token) { return mix(step, rank, token, 7777) % 3; }

// For a random time, which now and then is long.
__device__ void pause(unsigned step, int rank) {
  const unsigned dice = mix(step, rank, 1, 2);
  const long long cycles = dice % 512 == 0 ? 200000 : dice % 4 == 0 ? dice / 512 % 8000 : 0;
  for (const long long start = clock64(); clock64() - start < cycles;);
}

// Each kernel is one block.
extern "C" __global__ void prepare(unsigned* counter, int rank, int tokens, int heads, int dim,
                                   float* partial, float* lse, int* lens) {
  const unsigned step = *counter + 1;
  pause(step, rank);
  for (int i = threadIdx.x; i < tokens * heads * dim; i += blockDim.x) {
    const int row = i / dim, keys = length(step, rank, row / heads);
    partial[i] = keys ? value(step, rank, row, i % dim) : __int_as_float(0x7fffffff);
    lse[row] = 0;
    lens[row / heads] = keys;
  }
  __syncthreads();
  if (threadIdx.x == 0) *counter = step;
}

// `merged` is the combine of the partials; `gathered` is the gather of each rank's first heads.
extern "C" __global__ void verify(const unsigned* counter, int rank, int ranks, int tokens, int heads,
                                  int dim, const float* merged, const float* gathered,
                                  unsigned long long* tally) {
  const unsigned step = *counter;
  const int own = heads / ranks;
  for (int i = threadIdx.x; i < tokens * own * dim; i += blockDim.x) {
    const int column = i % dim, head = i / dim % own, token = i / dim / own;
    float sum = 0, count = 0;
    bool right = true;
    for (int other = 0; other < ranks; ++other) {
      const float got = gathered[(token * heads + other * own + head) * dim + column];
      const bool has_keys = length(step, other, token);
      right &= has_keys ? got == value(step, other, token * heads + head, column) : got != got;
      if (has_keys) sum += value(step, other, token * heads + rank * own + head, column), ++count;
    }
    right &= fabsf(merged[i] - (count ? sum / count : 0)) < 1e-3f;
    if (!right) atomicAdd(tally + 1, 1ull);
  }
  if (threadIdx.x == 0) ++*tally;
}

// In a layer, a key spells its position in bits of +1 and -1, so a query can single out any one position. The
// output is then that position's value, but for column 0, which each step stores anew for the last position.
__device__ float spelt(int position, int column) {
  return column < 16 ? (position >> column & 1) * 2 - 1 : 0;
}
__device__ float stored(int request, int position, int column) {
  return (29 * request + 7 * position + 13 * column) % 1024;
}
__device__ int sought(unsigned step, int request, int head, int length) {
  const unsigned dice = mix(step, request, head, 3);
  return dice % 4 ? dice / 4 % length : length - 1;
}

// A request has `keys` slots on this rank.
extern "C" __global__ void fill_cache(int rank, int ranks, int requests, int keys, int dim, half* k,
                                      half* v) {
  for (int i = threadIdx.x; i < requests * keys * dim; i += blockDim.x) {
    const int position = i / dim % keys * ranks + rank;
    k[i] = spelt(position, i % dim), v[i] = stored(i / dim / keys, position, i % dim);
  }
}

// `heads` are this rank's. A length of 0 means padding.
extern "C" __global__ void prepare_layer(unsigned* counter, const int* lens, int rank, int rows, int heads,
                                         int dim, half* q, half* k, half* v) {
  const unsigned step = *counter + 1;
  pause(step, rank);
  for (int i = threadIdx.x; i < rows * heads * dim; i += blockDim.x) {
    const int column = i % dim, head = i / dim % heads, request = i / dim / heads, last = lens[request] - 1;
    if (last < 0) continue;
    q[i] = 128 * spelt(sought(step, request, rank * heads + head, last + 1), column);
    k[request * dim + column] = spelt(last, column);
    v[request * dim + column] = column ? stored(request, last, column) : value(step, 0, request, 0);
  }
  __syncthreads();
  if (threadIdx.x == 0) *counter = step;
}

extern "C" __global__ void verify_layer(const unsigned* counter, const int* lens, int rank, int rows,
                                        int heads, int dim, const half* out, unsigned long long* tally) {
  for (int i = threadIdx.x; i < rows * heads * dim; i += blockDim.x) {
    const int column = i % dim, head = i / dim % heads, request = i / dim / heads, length = lens[request];
    const int position = length ? sought(*counter, request, rank * heads + head, length) : 0;
    if (length && !column && position < length - 1) continue;
    const float expected = !length  ? 0
                           : column ? stored(request, position, column)
                                    : value(*counter, 0, request, 0);
    if (!(fabsf(float(out[i]) - expected) < 0.1f)) atomicAdd(tally + 1, 1ull);
  }
  if (threadIdx.x == 0) ++*tally;
}
