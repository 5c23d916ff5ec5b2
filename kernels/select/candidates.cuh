// What top-k chooses from: a row's scores, and the ever shorter lists that are left of them.
#pragma once

#include "common/mask.cuh"
#include "select/radix.cuh"

// It sorts as the rule says: by the score's place among floats, and then by the position reversed. So no two
// are equal, and 0 is free to mean none.
using Candidate = unsigned long long;

__device__ inline unsigned order_of(float score) {
  const int bits = __float_as_int(score + 0.f);  // the addition turns -0 into +0
  return score != score ? 1 : bits ^ (unsigned(bits >> 31) | 0x80000000);
}

__device__ inline int position_of(Candidate candidate) { return ~unsigned(candidate); }  // -1 for none

// Level 0 is a row's scores, or the candidates that the ranks have gathered. Each further level is the best k
// of every tile of the level before, and lies behind it in `ranking.lists`.
struct List {
  const Ranking& ranking;
  int row = 0, count = 0, level = 0, start = 0;

  // The row's list at this level, or at the first that fits one tile.
  __device__ static List of(const Ranking& ranking, int row, int level = 1 << 30) {
    const int given = ranking.lengths.data ? ranking.lengths(row) : ranking.width;
    List list{ranking, row, min(max(given, 0), ranking.width)};
    if (list.count != given) report(ranking.status, BAD_LENGTH);
    for (; list.level < level && list.count > TOPK_TILE; ++list.level)
      list.start = list.next_start(), list.count = list.tiles() * ranking.k.value;
    return list;
  }

  __device__ int tiles() const { return (count + (TOPK_TILE - 1u)) / TOPK_TILE; }
  __device__ int next_start() const { return level ? start + count : 0; }

  __device__ bool has_scores() const { return !level && !ranking.gathered; }

  __device__ const Candidate* narrowed() const { return ranking.lists + (row * ranking.pitch + start); }

  __device__ const Candidate* address(unsigned i) const {
    const Ranking& r = ranking;
    return level ? narrowed() + i : r.gathered + (1ll * (i / r.k) * r.rows + row) * r.k.value + i % r.k;
  }

  __device__ Candidate operator[](unsigned i) const {
    if (!has_scores()) return *address(i);
    return Candidate(order_of(float(ranking.scores(row, i)))) << 32 |
           ~unsigned(position_of(ranking.dealing, ranking.dealing.rank, i));
  }

  // The upper halves of a tile's candidates.
  __device__ KeyTile orders(int tile) const {
    KeyTile own{{}, min(count - tile * TOPK_TILE, TOPK_TILE)};
    const unsigned first = tile * TOPK_TILE + own.first_index();
    const int left = own.count - own.first_index();
    const auto load_all = [&](auto order_at) {
#pragma unroll
      for (int j = 0; j < OWN_KEYS; ++j) own.keys[j] = order_at(32 * j);
    };
    // Past the end it reads the last one again, since a branch around each load would keep them from
    // overlapping.
    const auto load_some = [&](auto order_at) {
      load_all([&](int i) { return order_at(first + min(i, left - 1)) * (i < left); });
    };
    if (left <= 0) return own;
    const Mask mask = ranking.masks && !level ? reinterpret_cast<const Mask*>(ranking.masks)[row] : Mask{};
    const bool has_all = left + threadIdx.x % 32 >= 32 * OWN_KEYS;  // in the whole warp
    if (!has_scores()) {
      if (has_all && level)
        load_all([from = narrowed() + first](int i) { return unsigned(from[i] >> 32); });
      else
        load_some([&](unsigned i) { return unsigned(*address(i) >> 32); });
    } else if (has_all && ranking.scores.stride[1] == sizeof(Elem)) {
      load_all([from = &ranking.scores(row, first)](int i) { return order_of(float(from[i])); });
    } else {
      load_some([&](unsigned i) { return order_of(float(ranking.scores(row, i))); });
    }
    if (mask.begin || mask.holes) {
      unsigned seen = 0;
#pragma unroll 1
      for (int j = 0; j < OWN_KEYS; ++j) seen |= mask.sees(first + 32 * j) << j;
#pragma unroll
      for (int j = 0; j < OWN_KEYS; ++j) own.keys[j] *= seen >> j & 1;
    }
    return own;
  }
};

// The best k of one tile of a list, in the list's order. The whole block makes them.
struct Winners {
  const List& list;
  int first, count;
  int* indices;  // in shared memory, from the tile's start

  // With an `add_up` over the ranks, they are this rank's share of the best k of all.
  template <class AddUp>
  __device__ Winners(const List& list, int tile, AddUp add_up) : list(list), first(tile * TOPK_TILE) {
    __shared__ alignas(16) int room[MAX_TOPK];
    KeyTile own = list.orders(tile);
    // Scores that tie at the threshold get a second round, in which their positions are the keys.
    Threshold threshold;
#pragma unroll 1
    for (int round = 0;; ++round) {
      threshold = own.threshold(list.ranking.k.value, add_up);
      if (round || !threshold.is_tied) break;
      const int index = first + own.first_index();
#pragma unroll
      for (int j = 0; j < OWN_KEYS; ++j) {
        unsigned& key = own.keys[j];
        key = key == threshold.least ? unsigned(list[index + 32 * j]) : key > threshold.least ? ~0u : 0;
      }
    }
    count = own.compact(threshold.least, list.ranking.k.value, indices = room);
  }

  __device__ Winners(const List& list, int tile = 0) : Winners(list, tile, [](int*) {}) {}

  __device__ Candidate operator[](int place) const {
    return place < count ? list[first + indices[place]] : 0;
  }

  __device__ void write(Candidate* to) const {
#pragma unroll 1
    for (int place = threadIdx.x; place < list.ranking.k.value; place += THREADS) to[place] = (*this)[place];
  }
};
