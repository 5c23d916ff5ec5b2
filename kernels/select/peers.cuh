// The messages of one row's top-k over peer memory: a histogram for each pass of the radix select, and then
// each rank's winners. They follow each other in one chunk, so a row seldom takes more than a round.
//
// Nothing that is sent can be the Lamport sentinel: counts are at most a tile, and indices are not negative.
#pragma once

#include "exchange/lamport.cuh"
#include "select/radix.cuh"

constexpr int HISTOGRAM_BYTES = 2 * BINS;
static_assert(MAX_PEERS <= WARPS && TOPK_TILE < 0xffff, "a warp serves a peer, and a count fits 16 bits");
static_assert(2 * PASSES * HISTOGRAM_BYTES + 32 <= CHUNK_BYTES, "all passes leave room for some winners");

// The whole block calls each method.
struct RowExchange {
  LamportChannel& channel;
  int ranks, own_rank;
  int used = 0;  // bytes of this round's chunk

  // Adds the other ranks' counts to this one's.
  __device__ void add_up(int* counts) {
    const int rank = threadIdx.x / 32, at = used + threadIdx.x % 32 * 16;
    const bool has_peer = rank < ranks && rank != own_rank;
    int* own = counts + threadIdx.x % 32;
    const auto pair = [&](int i) { return unsigned(own[64 * i] | own[64 * i + 32] << 16); };
    if (has_peer) channel.send(rank, at, uint4{pair(0), pair(1), pair(2), pair(3)});
    __syncthreads();
    if (has_peer) {
      uint4 theirs;
      channel.await([&] { return arrived(theirs = channel.peek_vector(rank, at)) ? -1 : rank; });
      channel.reset_vector(rank, at);
      const unsigned pairs[4] = {theirs.x, theirs.y, theirs.z, theirs.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) atomicAdd(own + 32 * i, pairs[i / 2] >> i % 2 * 16 & 0xffff);
    }
    __syncthreads();
    used += HISTOGRAM_BYTES;
  }

  // Sends `count` indices to every rank, calls `take(place, rank, index)` for all of every rank's, and
  // returns how many they are. Every round starts with the count, so every peer is heard in it.
  template <class Take>
  __device__ int all_gather(const int* indices, int count, Take take) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, rank = warp % ranks,
              step = WARPS / ranks * 32;
    const int first = warp / ranks * 32 + lane;  // among the threads that serve this rank
    for (int done = 0;; used = 0) {
      const int room = (CHUNK_BYTES - used) / 16 - 1;  // in vectors
      const auto at = [&](int vector) { return used + 16 * (1 + vector); };
      const auto has = [&](int vector, int total) {
        return first < step && vector < room && done + 4 * vector < total;
      };
      if (first == 0) channel.send(rank, used, uint2{unsigned(count), 0});
#pragma unroll 1
      for (int vector = first; has(vector, count); vector += step)
        channel.send(rank, at(vector), reinterpret_cast<const uint4*>(indices + done)[vector]);

      uint2 header = {};  // of rank `lane`
      if (lane < ranks)
        channel.await([&] { return arrived(header = channel.peek_pair(lane, used)) ? -1 : lane; });
      const int counted = channel.failed ? 0 : min(header.x, MAX_TOPK), through = sum_through_lane(counted);
      const int theirs = __shfl_sync(WHOLE_WARP, counted, rank), end = __shfl_sync(WHOLE_WARP, through, rank);
      const int total = __shfl_sync(WHOLE_WARP, through, 31);
#pragma unroll 1
      for (int vector = first; has(vector, theirs); vector += step) {
        uint4 data;
        channel.await([&] { return arrived(data = channel.peek_vector(rank, at(vector))) ? -1 : rank; });
        channel.reset_vector(rank, at(vector));
        const unsigned words[4] = {data.x, data.y, data.z, data.w};
#pragma unroll
        for (int i = 0, place = end - theirs + done + 4 * vector; i < 4; ++i, ++place)
          if (place < end) take(place, rank, words[i]);
      }
      done += 4 * room;
      const bool has_more = __syncthreads_or(counted > done);
      if (first == 0) channel.reset_pair(rank, used);
      if (!has_more) return total;
      channel.next_round();
    }
  }
};
