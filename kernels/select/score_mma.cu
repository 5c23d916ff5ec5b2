// An indexer's scores on mma.sync. Each warp keeps one query in registers, and the keys pass them all. With
// fewer queries, the warps divide the keys instead.
//
// Defines: DIM, FORMAT, HELD_HEADS, THREADS, STAGES.
#include "select/key_pipeline.cuh"

static_assert(THREADS == 32 * INDEX_QUERIES && STAGES * THREADS * sizeof(KeyRow) == SHARED_BYTES,
              "as in tilings.py");

// The heads are the rows of the products, 16 at a time, and the keys are the columns.
struct HeldHeads {
  static constexpr int TILES = HELD_HEADS / 16;
  unsigned fragments[TILES][STEPS][4];
  float weights[HELD_GROUPS];

  __device__ void load(const HeadGroup* groups) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int group = 0; group < HELD_GROUPS; ++group) {
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i)
        fragments[group / 2][i / 2][i % 2 * 2 + group % 2] = groups[group].matrices[i / 2][i % 2][lane];
      weights[group] = groups[group].weights[lane / 4];
    }
  }

  // Which of 32 keys this lane gets the score of.
  __device__ static int own_key() {
    return threadIdx.x % 32 / 8 * 8 + threadIdx.x % 4 * 2 + threadIdx.x / 4 % 2;
  }

  __device__ float score(const KeyRow* keys) const {
    const int lane = threadIdx.x % 32;
    float sums[8] = {};  // over this lane's heads, for two of every 8 keys
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      unsigned words[STEPS][2];
      keys[8 * n + lane / 4].widen(words);
      float dots[TILES][4] = {};
#pragma unroll
      for (int i = 0; i < STEPS * TILES; ++i) {
        const int step = i / TILES, tile = i % TILES;
        mma_16x8x16<Half>(dots[tile], fragments[tile][step], words[step][0], words[step][1]);
      }
#pragma unroll
      for (int i = 0; i < 4 * TILES; ++i)
        sums[2 * n + i % 2] = fmaf(weights[i / 2], relu(dots[i / 4][i % 4]), sums[2 * n + i % 2]);
    }
    return reduce_scatter<4>(sums) * keys[own_key()].scale();
  }
};

// `packed` is what prepare.cu made of the queries.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    score(IndexQueries q, const unsigned char* packed, Rows rows, Cache cache, int aligned, Plan plan,
          View<float, 2> scores) {
  extern __shared__ KeyRow stages[];
  const int warp = threadIdx.x / 32, groups = head_groups(q.heads);
  for_each_split(plan, rows, [&](const KvSplit& split, bool) {
    const int team = split.rows > 2 ? INDEX_QUERIES : split.rows;  // warps that read the same keys
    const int query = warp % team, row = split.token + min(query, split.rows - 1);
    for (int first_group = 0; first_group < groups; first_group += HELD_GROUPS) {
      KeyPipeline<STAGES - 1> pipeline{stages, {plan, cache, split}, bool(aligned)};
      pdl_wait_and_launch_dependents();
      pipeline.start();
      HeldHeads heads;
      heads.load(reinterpret_cast<const HeadGroup*>(packed) + 1ll * row * groups + first_group);
      for (int tile = 0; pipeline.first_key(tile) < split.end; ++tile) {
        pipeline.wait(tile);
        __syncthreads();
        pipeline.copy(tile + STAGES - 1);
        const int count = query < split.rows ? min(split.end - pipeline.first_key(tile), THREADS) : 0;
#pragma unroll 1
        for (int first = warp / team * 32; first < count; first += THREADS / team) {
          const float score = heads.score(pipeline.stage(tile) + first);
          if (const int key = first + heads.own_key(); key < count)
            add_score(scores(row, pipeline.first_key(tile) + key), score, first_group);
        }
      }
      __syncthreads();
    }
  });
  pdl_wait_and_launch_dependents();
}
