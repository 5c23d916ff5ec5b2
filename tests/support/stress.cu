// Inputs for one replay of the direct exchange, and the check of its outputs, both made on the device.
//
// In step s, rank r's value at (row, column) is a small whole number that depends on all four. Some shards
// are empty and hold NaN; the others have LSE 0, so the merged output is the plain mean of their values.

__device__ unsigned mix(unsigned a, unsigned b, unsigned c, unsigned d) {
  unsigned x = a * 0x9e3779b1u + b * 0x85ebca77u + c * 0xc2b2ae3du + d * 0x27d4eb2fu;
  x = (x ^ x >> 15) * 0x2c1b3c6du;
  return x ^ x >> 13;
}

__device__ float value(unsigned step, int rank, int row, int column) {
  return mix(step, rank, row, column) % 1024;
}
__device__ int length(unsigned step, int rank, int token) { return mix(step, rank, token, 7777) % 3; }

// One block. It starts with a random pause, now and then a long one.
extern "C" __global__ void prepare(unsigned* counter, int rank, int tokens, int heads, int dim,
                                   float* partial, float* lse, int* lens) {
  const unsigned step = *counter + 1, dice = mix(step, rank, 1, 2);
  const long long pause = dice % 512 == 0 ? 200000 : dice % 4 == 0 ? dice / 512 % 8000 : 0;
  for (const long long start = clock64(); clock64() - start < pause;);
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
