// An indexer's scores on Hopper's wgmma. Each warp widens its own keys into registers, once for all the
// queries, which lie in shared memory. The warpgroups never meet, so one multiplies while another sums.
//
// Defines: DIM, FORMAT, HELD_HEADS, THREADS, STAGES.
#include "common/wgmma.cuh"
#include "select/key_pipeline.cuh"

struct Shared {
  HeadGroup heads[INDEX_QUERIES * HELD_GROUPS];
  KeyRow stages[STAGES * THREADS];
  Mbarrier heads_landed;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "as tilings.py reserves");

// A product has 64 heads as its columns, which may be those of several queries.
constexpr int PRODUCT_QUERIES = 64 / HELD_HEADS;

// A warp's 32 keys, as its rows of two products.
struct HeldKeys {
  unsigned fragments[2][STEPS][4];
  float scale;  // of the key that this lane gets the scores of

  __device__ static int own_key() { return threadIdx.x % 4 * 8 + threadIdx.x % 32 / 4; }

  __device__ explicit HeldKeys(const KeyRow* keys) : scale(keys[own_key()].scale()) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      unsigned words[STEPS][2];
      keys[8 * n + threadIdx.x % 32 / 4].widen(words);
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i) fragments[n / 2][i / 2][i % 2 * 2 + n % 2] = words[i / 2][i % 2];
    }
  }

  template <class Meanwhile>
  __device__ void score(const HeadGroup* heads, float (&scores)[PRODUCT_QUERIES], Meanwhile meanwhile) const {
    float dots[2][8][4], sums[PRODUCT_QUERIES][4] = {};
    const auto start = [&](int half) {
      wgmma_start(dots[half], [&] {
        wgmma_registers_by_matrices<false, sizeof(HeadGroup)>(dots[half], fragments[half][0],
                                                              heads->matrices[0]);
#pragma unroll
        for (int step = 1; step < STEPS; ++step)
          wgmma_registers_by_matrices<true, sizeof(HeadGroup)>(dots[half], fragments[half][step],
                                                               heads->matrices[step]);
      });
    };
    start(0), start(1);
    meanwhile();
    const auto add = [&](int half) {
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const float2 weights = reinterpret_cast<const float2*>(heads[n].weights)[threadIdx.x % 4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& sum = sums[n / HELD_GROUPS][2 * half + i / 2];
          sum = fmaf(i % 2 ? weights.y : weights.x, relu(dots[half][n][i]), sum);
        }
      }
    };
    wgmma_finish<1>(dots[0]), add(0);
    wgmma_finish<0>(dots[1]), add(1);
#pragma unroll
    for (int query = 0; query < PRODUCT_QUERIES; ++query)
      scores[query] = reduce_scatter<1>(sums[query]) * scale;
  }
};

// `packed` is what prepare.cu made of the queries.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    score(IndexQueries q, const unsigned char* packed, Rows rows, Cache cache, int aligned, Plan plan,
          View<float, 2> scores) {
  extern __shared__ __align__(128) char bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  const int first = threadIdx.x / 32 * 32, groups = head_groups(q.heads);
  if (threadIdx.x == 0) shared.heads_landed.init(1), fence_proxy_async();
  unsigned passes = 0;
  for_each_split(plan, rows, [&](const KvSplit& split, bool) {
    const int queries = __shfl_sync(WHOLE_WARP, split.rows, 0);  // so the compiler knows that a warp agrees
    const int tiles = __shfl_sync(
        WHOLE_WARP, ceil_div(split.end - split.begin - first / WARPGROUP * WARPGROUP, THREADS), 0);
    for (int first_group = 0; first_group < groups; first_group += HELD_GROUPS) {
      KeyPipeline<STAGES> pipeline{shared.stages, {plan, cache, split}, bool(aligned)};
      __syncthreads();  // all are done with the last pass's heads
      pdl_wait_and_launch_dependents();
      if (threadIdx.x == 0) {
        constexpr int BYTES = HELD_GROUPS * sizeof(HeadGroup);
        const HeadGroup* from =
            reinterpret_cast<const HeadGroup*>(packed) + 1ll * split.token * groups + first_group;
        shared.heads_landed.arrive_expect_tx(queries * BYTES);
        for (int query = 0; query < queries; ++query)
          tma_load_1d(shared_address(shared.heads) + query * BYTES, from + query * groups, BYTES,
                      shared.heads_landed, l2_policy(false));
      }
      __syncwarp();
      pipeline.start();
      shared.heads_landed.wait(passes++);
      for (int tile = 0; tile < tiles; ++tile) {
        pipeline.wait(tile);
        const HeldKeys keys(pipeline.stage(tile) + first);
        __syncwarp();
        const int key = pipeline.first_key(tile) + first + keys.own_key();
#pragma unroll 1
        for (int query = 0; query < queries; query += PRODUCT_QUERIES) {
          float found[PRODUCT_QUERIES];
          keys.score(shared.heads + query * HELD_GROUPS, found, [&] {
            if (query == 0) pipeline.copy(tile + STAGES);
          });
#pragma unroll
          for (int i = 0; i < PRODUCT_QUERIES; ++i)
            if (query + i < queries && key < split.end)
              add_score(scores(split.token + query + i, key), found[i], first_group);
        }
      }
      cp_async_wait<0>();
    }
  });
  pdl_wait_and_launch_dependents();
}
