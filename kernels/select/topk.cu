// The exact top k of scores that are sharded over ranks. A block takes a row.
//
// Each rank finds its local top k by a radix select. The ranks gather these candidates, and each finds the
// global top k among them. A candidate is a 64-bit key that sorts as the rule says: the score's rank among
// floats, then the position reversed. So no two keys are equal, and 0 is free to mean that there is none.
#include "common/args.cuh"
#include "common/scan.cuh"
#include "common/status.cuh"

using Key = unsigned long long;
constexpr int THREADS = 1024, DIGIT_BITS = 11;
static_assert(2 * THREADS == 1 << DIGIT_BITS, "a thread has two digits");

__device__ inline Key key_of(float score, unsigned position) {
  const unsigned bits = score == 0 ? 0 : __float_as_uint(score);
  const unsigned order = score != score ? 1 : bits >> 31 ? ~bits : bits | 0x80000000u;
  return Key(order) << 32 | ~position;
}

template <class KeyAt, class Visit>
__device__ void for_each_key(int count, KeyAt key_at, Visit visit) {
  constexpr int BATCH = 4;
  for (unsigned first = threadIdx.x; first < count; first += BATCH * THREADS) {
    Key keys[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) keys[i] = first + i * THREADS < count ? key_at(first + i * THREADS) : 0;
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (keys[i]) visit(keys[i]);
  }
}

// The k best keys are those from the result on. It is found digit by digit, from the top.
template <class KeyAt>
__device__ Key threshold(int count, int k, KeyAt key_at) {
  __shared__ int tally[2 * THREADS], found_digit, still_wanted;
  Key prefix = 0, known = 0;
  for (int shift = 64 - DIGIT_BITS, wanted = count > k ? k : 0; wanted; shift = max(shift - DIGIT_BITS, 0)) {
    tally[threadIdx.x] = tally[THREADS + threadIdx.x] = 0;
    __syncthreads();
    for_each_key(count, key_at, [&](Key key) {
      if ((key & known) == prefix) atomicAdd(&tally[(key >> shift) % (2 * THREADS)], 1);
    });
    __syncthreads();
    const int high = 2 * (THREADS - threadIdx.x) - 1, tallies[2] = {tally[high], tally[high - 1]};
    int total = 0, above = sum_before(tallies[0] + tallies[1], total);
    if (total <= wanted) break;
    for (int i = 0; i < 2; above += tallies[i++]) {
      if (above < wanted && wanted <= above + tallies[i])
        found_digit = high - i, still_wanted = wanted == above + tallies[i] ? 0 : wanted - above;
    }
    __syncthreads();
    prefix |= Key(found_digit) << shift, known = ~0ull << shift, wanted = still_wanted;
  }
  return prefix;
}

// Calls `write(place, key)` for each place up to `places`, with the k best keys in any order and then 0.
template <class KeyAt, class Write>
__device__ void select(int count, int k, int places, KeyAt key_at, Write write) {
  __shared__ int taken;
  if (threadIdx.x == 0) taken = 0;
  const Key least = threshold(count, k, key_at);
  __syncthreads();
  for_each_key(count, key_at, [&](Key key) {
    if (key < least) return;
    if (const int place = atomicAdd(&taken, 1); place < places) write(place, key);
  });
  __syncthreads();
  for (int place = taken + threadIdx.x; place < places; place += THREADS) write(place, 0);
}

// `candidates` is [rows, k].
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    local_topk(View<Elem, 2> scores, int width, View<int, 1> lengths, int k, int ranks, int rank,
               int interleave, int* status, unsigned long long* candidates) {
  pdl_wait_and_launch_dependents();
  const int length = lengths(blockIdx.x);
  if (length < 0 || length > width) report(status, BAD_LENGTH);
  select(
      min(max(length, 0), width), k, k,
      [&](unsigned key) {
        return key_of(float(scores(blockIdx.x, key)),
                      key + (key / interleave * (ranks - 1) + rank) * interleave);
      },
      [&](int place, Key key) { candidates[1ll * blockIdx.x * k + place] = key; });
}

// `candidates` is [ranks, rows, k].
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    global_topk(const unsigned long long* candidates, int ranks, int k, View<int, 2> out) {
  __shared__ unsigned positions[MAX_TOPK];  // a missing one sorts last, and reads as -1
  const int places = 1 << 32 - __clz(k - 1);
  pdl_wait_and_launch_dependents();
  select(
      ranks * k, k, places,
      [&](unsigned i) { return candidates[(1ll * (i / k) * gridDim.x + blockIdx.x) * k + i % k]; },
      [&](int place, Key key) { positions[place] = ~unsigned(key); });

  // A bitonic sort.
  for (int size = 2; size <= places; size *= 2) {
    for (int apart = size / 2; apart; apart /= 2) {
      __syncthreads();
      for (int pair = threadIdx.x; pair < places / 2; pair += THREADS) {
        const int low = 2 * pair - (pair & apart - 1);
        const unsigned a = positions[low], b = positions[low + apart];
        if (a > b == !(low & size)) positions[low] = b, positions[low + apart] = a;
      }
    }
  }
  __syncthreads();
  for (int place = threadIdx.x; place < k; place += THREADS) out(blockIdx.x, place) = positions[place];
}
