// An indexer's work on one rank: a key's score is the sum over heads of weight * relu(query . key).
//
// Defines: DIM, FORMAT, TENSOR_CORES.
//
// A score's bits depend only on its query and key, and not on where the key lies. That is why every
// number of ranks selects the same positions.
#include "plan/tokens.cuh"
#include "select/index_keys.cuh"

constexpr int THREADS = BLOCK_THREADS, WARPS = THREADS / 32;

__device__ IndexKey key_at(const Cache& cache, const Plan& plan, int page, int slot) {
  if (unsigned(page) < unsigned(cache.pages)) return {cache.k.at(page, slot), cache.v.at(page, slot)};
  report(plan.status, PAGE_OUTSIDE);
  return {};
}

__device__ inline float relu(float x) { return x < 0 ? 0 : x; }  // NaN stays

extern "C" __global__ void __launch_bounds__(THREADS) place(const int* words, int requests, Plan plan) {
  const Lengths lengths{words, requests};
  const int row = blockIdx.x * THREADS + threadIdx.x;
  if (row == 0) *plan.tokens = lengths.tokens();
  if (row < lengths.tokens()) lengths.place(plan, lengths.request_of(row), row);
}

// A warp takes a row.
extern "C" __global__ void __launch_bounds__(THREADS)
    store(View<Elem, 2> keys, int rows, Cache cache, Plan plan) {
  const int row = blockIdx.x * WARPS + threadIdx.x / 32;
  const Token token = token_in(plan, row, rows);
  if (token.page < 0) return;
  if (const IndexKey key = key_at(cache, plan, token.page, token.slot); key.values)
    key.store(row_of(keys, DIM, row));
}

#if TENSOR_CORES
constexpr int TILES = DIM <= 128 ? 2 : 1, WARP_KEYS = 16 * TILES;

// Keys are the rows of the products and heads the columns. Of every 32 dimensions a lane holds 8
// neighbours, for keys and queries alike, which is a mere reordering of each sum.
template <class Find, class Write>
__device__ void score_keys(const Elem* q, int heads, const Row& weights, Find find, Write write) {
  const int lane = threadIdx.x % 32;
  unsigned keys[TILES][DIM / 16][4];
  float scales[TILES][2], sums[TILES][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * TILES; ++i) {
    const IndexKey key = find(8 * i + lane / 4);
    scales[i / 2][i % 2] = key.scale();
#pragma unroll
    for (int step = 0; step < DIM / 32; ++step) {
      float x[8];
      key.load(32 * step + lane % 4 * 8, x);
#pragma unroll
      for (int j = 0; j < 4; ++j) keys[i / 2][2 * step + j / 2][j % 2 * 2 + i % 2] = pack_word(x + 2 * j);
    }
  }
#pragma unroll 2
  for (int first = 0; first < heads; first += 8) {
    const uint4* query =
        reinterpret_cast<const uint4*>(q + min(first + lane / 4, heads - 1) * DIM) + lane % 4;
    float dots[TILES][4] = {};
#pragma unroll
    for (int step = 0; step < DIM / 32; ++step) {
      const uint4 v = query[4 * step];
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        mma_16x8x16<Elem>(dots[tile], keys[tile][2 * step], v.x, v.y);
        mma_16x8x16<Elem>(dots[tile], keys[tile][2 * step + 1], v.z, v.w);
      }
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int head = first + lane % 4 * 2 + j;
      if (head >= heads) continue;
      const float weight = *reinterpret_cast<const float*>(weights.data + head * weights.step);
#pragma unroll
      for (int i = 0; i < 2 * TILES; ++i)
        sums[i / 2][i % 2] =
            fmaf(weight, relu(dots[i / 2][i % 2 * 2 + j] * scales[i / 2][i % 2]), sums[i / 2][i % 2]);
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * TILES; ++i) {
    const float sum = sum_over_lanes(sums[i / 2][i % 2], 1, 4);
    if (lane % 4 == 0) write(8 * i + lane / 4, sum);
  }
}
#else
constexpr int WARP_KEYS = 32;

template <class Find, class Write>
__device__ void score_keys(const Elem* q, int heads, const Row& weights, Find find, Write write) {
  const IndexKey key = find(threadIdx.x % 32);
  float sum = 0;
  for (int head = 0; head < heads; ++head) {
    float dot = 0, x[8];
    for (int column = 0; column < DIM; column += 8) {
      key.load(column, x);
#pragma unroll
      for (int i = 0; i < 8; ++i) dot = fmaf(float(q[head * DIM + column + i]), x[i], dot);
    }
    sum = fmaf(*reinterpret_cast<const float*>(weights.data + head * weights.step), relu(dot * key.scale()),
               sum);
  }
  write(threadIdx.x % 32, sum);
}
#endif

// Row blockIdx.x against the keys that it sees, which the blocks of that row share out. `q` is
// [rows, heads, DIM], and `lengths` gets how many scores each row has.
extern "C" __global__ void __launch_bounds__(THREADS)
    score(const Elem* q, View<float, 2> weights, Rows rows, Cache cache, Plan plan, View<float, 2> scores,
          int* lengths) {
  const Token token = token_in(plan, rows.first + blockIdx.x, rows.batch);
  const int length = local_length(plan, token.position + 1);
  if (blockIdx.y == 0 && threadIdx.x == 0) lengths[blockIdx.x] = length;
  for (int first = (blockIdx.y * WARPS + threadIdx.x / 32) * WARP_KEYS; first < length;
       first += gridDim.y * WARPS * WARP_KEYS) {
    score_keys(
        q + 1ll * blockIdx.x * plan.heads * DIM, plan.heads, row_of(weights, plan.heads, blockIdx.x),
        [&](int i) {
          const int key = first + i;
          return key < length ? key_at(cache, plan, page_of(plan, token.table, key), key % plan.page_size)
                              : IndexKey{};
        },
        [&](int i, float score) {
          if (first + i < length) scores(blockIdx.x, first + i) = score;
        });
  }
}
