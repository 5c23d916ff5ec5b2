// The loop of sm90_mla.cuh, fed row by row. It takes any page size, sparse attention and 8-bit formats.
//
// Defines: FORMAT (PLAIN, FP8 or FP8_DS_MLA), SPARSE. With FP8, QK_DIM is a multiple of 16.
#include "attend/sm90_mla.cuh"
#include "kv/format.cuh"
#include "kv/paged.cuh"

struct RowTiles {
  const Plan& plan;
  const Piece& piece;
  int count;

  __device__ int key(int tile) const { return piece.begin + tile * SIDE; }

  // Rows outside the piece are never read.
  template <int>
  __device__ void clear_strangers(const KeyTile&, int, int) const {}
};

// Each mixer warp has 8 rows of every tile. A lane copies 16 stored bytes to where the first vector that they
// become belongs, and later widens them in place, so quantised rows need no buffer of their own.
struct RowFeeder {
  static constexpr int WRITING_WARPS = 2 * WARPGROUP / 32;
  static constexpr int WIDENING = FORMAT == PLAIN ? 1 : 2, ROPE_WIDENING = FORMAT == FP8 ? 2 : 1;
  static constexpr int ROW_BYTES = FORMAT == FP8_DS_MLA ? 656 : 2 * QK_DIM / WIDENING;
  static constexpr int ROPE_BYTES = 2 * (QK_DIM - V_DIM) / ROPE_WIDENING;
  Shared& shared;
  RowTiles tiles;
  const Cache& cache;
  unsigned use;
  unsigned thread;    // read anew for each tile, or addresses would be kept in registers that are not there
  const char* known;  // row `lane % 8` of the next tile to copy, which is on its way to L2
  int2 found;         // and of the tile after

  __device__ void start(bool is_first) {
    thread = thread_index();
    found = find(0);
    if (!is_first) leave_buffers();
    advance(0);
    follow_prior_kernel();
    copy(0);
    copy(1);
    land<1>(0);
    meet_cluster();  // the queries have left the ring
    copy(2);
    land<1>(1);
  }

  __device__ void look_ahead(int) {}
  __device__ void meanwhile(int tile) { land<0>(tile + STAGES - 1); }
  __device__ void refill(int tile) { copy(tile + STAGES); }

  __device__ int own_rows() const { return (thread / 32 - WARPGROUP / 32) * 8; }

  __device__ int2 find(int tile) const {
    return PagedRows{tiles.plan, cache, tiles.piece}.find(tiles.key(tile) + own_rows() + thread % 8);
  }

  __device__ void advance(int tile) {
    known = PagedRows{tiles.plan, cache, tiles.piece}.row(cache.k, found);
    found = find(tile + 1);
#pragma unroll
    for (int at = 0; at < ROW_BYTES + 128; at += 512)
      if (known) prefetch_to_l2(known + min(at + thread % 32 / 8 * 128, ROW_BYTES - 1));
  }

  // In each pass over the latent, four lanes have 64 bytes of one row and the next four those of the next
  // row, whose vectors lie in other banks.
  __device__ int latent_row(int pair) const { return 2 * pair + thread / 4 % 2; }
  __device__ int latent_chunk(int pass) const { return 16 * pass + thread % 32 / 8 * 4 + thread % 4; }

  __device__ void copy(int tile) {
    if (tile < tiles.count) {
      thread = thread_index();
      shared.ring.claim(use + tile);
      const KeyTile to = shared.tile(use + tile);
      const auto copy_chunk = [&](int row, const char* from, int at, int vector, bool exists = true) {
        copy_async(to.at(own_rows(), row, vector), from && exists ? from + at : cache.k.data, from && exists,
                   l2_policy(false));
      };
      const auto address_of = [&](int row) {
        return (const char*)__shfl_sync(WHOLE_WARP, (long long)known, row);
      };
#pragma unroll 1
      for (int pair = 0; pair < 4; ++pair) {
        const char* from = address_of(latent_row(pair));
#pragma unroll
        for (int pass = 0; pass < 4 / WIDENING; ++pass)
          copy_chunk(latent_row(pair), from, 16 * latent_chunk(pass), WIDENING * latent_chunk(pass));
      }
      const int row = thread % 32 / 4;
      const char* from = address_of(row);
#pragma unroll
      for (int pass = 0; pass < 2 / ROPE_WIDENING; ++pass) {
        const int chunk = 4 * pass + thread % 4;
        copy_chunk(row, from, ROW_BYTES - ROPE_BYTES + 16 * chunk, V_DIM / VEC + ROPE_WIDENING * chunk,
                   16 * chunk < ROPE_BYTES);
      }
      if (FORMAT == FP8_DS_MLA && thread % 4 == 0) copy_chunk(row, from, V_DIM, 1);  // the scales
      advance(tile + 1);
    }
    commit_copies();
  }

  __device__ static void widen(unsigned at, float scale) {
    const uint4 stored = load_shared(at);
    const unsigned words[4] = {stored.x, stored.y, stored.z, stored.w};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float x[VEC];
      from_e4m3(words[2 * half], x);
      from_e4m3(words[2 * half + 1], x + 4);
#pragma unroll
      for (float& each : x) each *= scale;
      store_shared(at ^ 16 * half, pack(x));
    }
  }

  // Waits for a tile, with the copies of LATER tiles behind it, and hands it to the scorer.
  template <int LATER>
  __device__ void land(int tile) {
    if (tile >= tiles.count) return;
    thread = thread_index();
    const KeyTile keys = shared.tile(use + tile);
    const int lane = thread % 32;
    wait_for_copies<LATER>();
    float scales = 1;  // lane i has that of row i / 4 and block i % 4
    if (FORMAT == FP8_DS_MLA) {
      __syncwarp();
      scales = __uint_as_float(load_shared_word(keys.at(own_rows(), lane / 4, 1) + lane % 4 * 4));
      __syncwarp();
    }
#pragma unroll 1
    for (int pair = 0; pair < 4 * (WIDENING - 1); ++pair) {
#pragma unroll
      for (int pass = 0; pass < 2; ++pass) {
        const int row = latent_row(pair), chunk = latent_chunk(pass);
        widen(keys.at(own_rows(), row, 2 * chunk),
              FORMAT == FP8 ? 1 : __shfl_sync(WHOLE_WARP, scales, 4 * row + chunk / 8));
      }
    }
    if (FORMAT == FP8) widen(keys.at(own_rows(), lane / 4, V_DIM / VEC + lane % 4 * 2), 1);
#pragma unroll
    for (int pass = 0; FORMAT == FP8_DS_MLA && IS_HALF<Elem> && pass < 2; ++pass) {
      const unsigned at = keys.at(own_rows(), lane / 4, V_DIM / VEC + 4 * pass + lane % 4);
      float x[VEC];
      unpack<BFloat16>(load_shared(at), x);
      store_shared(at, pack(x));
    }
    publish_shared();
    __syncwarp();
    shared.ring.filled[(use + tile) % STAGES].arrive(lane == 0);
  }
};

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
    attend(View<Elem, 4> q, int heads_per_rank, Rows rows, Cache cache, Plan plan, Scoring scoring, Elem* out,
           float* lse, Elem* extra_out, float* extra_lse) {
  attend_mla<RowFeeder>({q, heads_per_rank}, rows, plan, scoring, {out, lse, extra_out, extra_lse, V_DIM},
                        [&](Shared& shared, const Piece& piece, unsigned use) {
                          return RowFeeder{
                              shared, {plan, piece, ceil_div(piece.end - piece.begin, SIDE)}, cache, use};
                        });
}
