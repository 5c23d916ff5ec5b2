// Turns global positions into this rank's local indices, for kernels that are not ours.
#include "select/compact.cuh"

constexpr int THREADS = BLOCK_THREADS;

extern "C" __global__ void __launch_bounds__(THREADS)
    localise(View<int, 2> positions, int width, Dealing dealing, int* status, View<int, 2> out,
             View<int, 1> counts) {
  pdl_wait_and_launch_dependents();
  const int count = compact<THREADS>(
      positions, blockIdx.x, width, status,
      [&](int position) { return owner_of(dealing, position) == dealing.rank; },
      [&](int position) { return local_index(dealing, position); },
      [&](int place, int key) { out(blockIdx.x, place) = key; });
  for (int place = count + threadIdx.x; place < width; place += THREADS) out(blockIdx.x, place) = -1;
  if (threadIdx.x == 0) counts(blockIdx.x) = count;
}
