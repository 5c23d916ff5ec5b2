// The loop of sm90_mla.cuh, fed by the tensor copy engine. It takes dense attention on unquantised pages.
#include "attend/sm90_mla.cuh"
#include "kv/boxes.cuh"

// One warp refills each buffer. Fetching further ahead, into L2, only slows the copies.
struct BoxFeeder {
  static constexpr int WRITING_WARPS = 1;
  Shared& shared;
  BoxedTiles<SIDE> tiles;
  const TensorMap& map;
  unsigned use;
  int warp;  // among the mixers'
  int2 box;

  // Warp i starts on tile i. As in sm90_gqa.cu, only L2 may be touched before the kernel ahead has ended.
  __device__ void start(bool is_first) {
    warp = warp_index() - WARPGROUP / 32;
    box = tiles.locate(warp);
    if (is_first && warp < 2) tiles.prefetch<PANELS>(map, box);
    follow_prior_kernel();
    if (warp == 0) feed(warp);
    meet_cluster();  // the queries have left the ring
    if (warp > 0 && warp < STAGES) feed(warp);
  }

  __device__ void look_ahead(int tile) { box = warp == 0 ? tiles.locate(tile + STAGES) : int2{0, -1}; }
  __device__ void meanwhile(int) {}

  __device__ void refill(int tile) {
    if (warp == 0) feed(tile + STAGES);
  }

  // Claiming a buffer for no tile keeps the block here until its twin has sent its last signal.
  __device__ void feed(int tile) {
    Barrier& landed = shared.ring.claim(use + tile);
    if (tile < tiles.count) tiles.copy<PANELS>(shared.tile(use + tile), map, box, landed);
  }
};

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
    attend(View<Elem, 4> q, int heads_per_rank, Rows rows, Cache cache, Plan plan, Scoring scoring, Elem* out,
           float* lse, Elem* extra_out, float* extra_lse, const __grid_constant__ Boxes boxes) {
  attend_mla<BoxFeeder>({q, heads_per_rank}, rows, plan, scoring, {out, lse, extra_out, extra_lse, V_DIM},
                        [&](Shared& shared, const Piece& piece, unsigned use) {
                          return BoxFeeder{shared, {plan, cache, piece, boxes.rows}, boxes.k, use};
                        });
}
