// An indexer's scores on tensor cores: for each key, the sum over heads of weight * relu(query . key).
//
// Defines: DIM, FORMAT, HELD_TILES, STAGES.
//
// The work follows a stream-K schedule whose tiles are up to 4 queries of a request. Each warp keeps one
// query in registers, and a cp.async pipeline brings the keys past them all. With fewer queries, the warps
// divide the keys instead.
//
// A score's bits depend only on its query and key, and not on where the key lies. That is why every number
// of ranks selects the same positions.
#include "select/key_rows.cuh"

constexpr int THREADS = INDEX_TILE_KEYS, WARPS = THREADS / 32;
static_assert(STAGES * THREADS * sizeof(KeyRow) == SHARED_BYTES, "as tilings.py reserves");

// Some of a query's heads, which are the rows of the products. Keys are the columns.
struct HeldHeads {
  unsigned fragments[HELD_TILES][STEPS][4];
  float2 weights[HELD_TILES];

  __device__ explicit HeldHeads(const HeadTile* tiles) {
#pragma unroll
    for (int tile = 0; tile < HELD_TILES; ++tile) {
#pragma unroll
      for (int step = 0; step < STEPS; ++step)
        reinterpret_cast<uint4&>(fragments[tile][step]) = tiles[tile].fragments[step][threadIdx.x % 32];
      weights[tile] = tiles[tile].weights[threadIdx.x % 32 / 4];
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
      float dots[HELD_TILES][4] = {};
#pragma unroll
      for (int unit = 0; unit < UNITS; ++unit) {
        const auto [low, high] = keys[8 * n + lane / 4].widen(lane % 4 * UNITS + unit);
        const unsigned words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
        for (int i = 0; i < 4 * HELD_TILES; ++i) {
          const int step = i / HELD_TILES, tile = i % HELD_TILES;
          mma_16x8x16<Half>(dots[tile], fragments[tile][4 * unit + step], words[2 * step],
                            words[2 * step + 1]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * HELD_TILES; ++i) {
        const float weight = i % 4 < 2 ? weights[i / 4].x : weights[i / 4].y;
        sums[2 * n + i % 2] = fmaf(weight, relu(dots[i / 4][i % 4]), sums[2 * n + i % 2]);
      }
    }
    // Eight lanes have parts of the same 8 sums. In each step a lane gives away half of what it has left.
#pragma unroll
    for (int half = 4; half; half /= 2) {
      const bool keeps_upper = lane & 4 * half;
#pragma unroll
      for (int i = 0; i < half; ++i) {
        const float kept = keeps_upper ? sums[half + i] : sums[i],
                    given = keeps_upper ? sums[i] : sums[half + i];
        sums[i] = kept + __shfl_xor_sync(WHOLE_WARP, given, 4 * half);
      }
    }
    return keys[own_key()].scaled(sums[0]);
  }
};

// Each thread finds one key of every tile.
struct KeyPipeline {
  KeyRow* stages;
  PagedRows paged;
  bool aligned;
  int2 next;  // this thread's key of the next tile to copy

  __device__ KeyRow* stage(int tile) const { return stages + tile % STAGES * THREADS; }
  __device__ int first_key(int tile) const { return paged.split.begin + tile * THREADS; }
  __device__ bool has(int tile) const { return first_key(tile) < paged.split.end; }

  // Only L2 may be touched before the previous kernel has ended.
  __device__ void start(bool is_first) {
    int2 found[STAGES];
#pragma unroll
    for (int tile = 0; tile < STAGES; ++tile) found[tile] = paged.find(first_key(tile) + threadIdx.x);
#pragma unroll
    for (int tile = 0; is_first && tile < STAGES - 1; ++tile) {
      const IndexKey key = key_at(paged, found[tile]);
      for (int at = 0; key.values && at < DIM / 16 * BLOCK_BYTES; at += 128) prefetch_to_l2(key.values + at);
      if (key.scales && threadIdx.x % 8 == 0) prefetch_to_l2(key.scales);
    }
    pdl_wait_and_launch_dependents();
#pragma unroll
    for (int tile = 0; tile < STAGES - 1; ++tile) copy(tile, found[tile]);
    next = found[STAGES - 1];
  }

  // Waits for a tile, and refills the stage of the one before it.
  __device__ const KeyRow* take(int tile) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    copy(tile + STAGES - 1, next);
    next = paged.find(first_key(tile + STAGES) + threadIdx.x);
    return stage(tile);
  }

  __device__ void copy(int tile, int2 found) const {
    const unsigned long long policy = l2_policy(paged.split.reads_keys_alone(paged.plan));
    if (has(tile))
      stage(tile)[threadIdx.x / 32 * 32].fill(key_at(paged, found), aligned, paged.cache.k.data, policy);
    cp_async_commit();
  }
};

// `packed` is what prepare.cu made of the queries. A row also gets scores of keys that only later rows see.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    score(IndexQueries q, const unsigned char* packed, Rows rows, Cache cache, int aligned, Plan plan,
          View<float, 2> scores) {
  extern __shared__ KeyRow stages[];
  const int warp = threadIdx.x / 32, tiles = head_tiles(q.heads);
  for_each_split(plan, rows, [&](const KvSplit& split, bool is_first) {
    const int team = split.rows > 2 ? WARPS : split.rows;  // warps that read the same keys
    const int query = warp % team, row = split.token + min(query, split.rows - 1);
    for (int first_tile = 0; first_tile < tiles; first_tile += HELD_TILES) {  // if registers cannot hold all
      KeyPipeline pipeline{stages, {plan, cache, split}, bool(aligned)};
      pipeline.start(is_first && !first_tile);
      const HeldHeads heads(reinterpret_cast<const HeadTile*>(packed) + 1ll * row * tiles + first_tile);
      for (int tile = 0; pipeline.has(tile); ++tile) {
        const KeyRow* keys = pipeline.take(tile);
        const int count = query < split.rows ? min(split.end - pipeline.first_key(tile), THREADS) : 0;
#pragma unroll 1
        for (int first = warp / team * 32; first < count; first += THREADS / team) {
          const float score = heads.score(keys + first);
          if (first + heads.own_key() >= count) continue;
          float& to = scores(row, pipeline.first_key(tile) + first + heads.own_key());
          to = first_tile ? to + score : score;
        }
      }
      __syncthreads();
    }
  });
  pdl_wait_and_launch_dependents();
}
