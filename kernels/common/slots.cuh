// Where a step's tokens lie in the pages of this rank.
#pragma once

#include "common/mask.cuh"

// The words of `plan.header`. TOP_PAGE is the highest page id in use, if plan/amend.cu has looked.
enum HeaderWord { REQUESTS, STORES, TOP_PAGE };

// Where a new token goes.
struct alignas(8) Slot {
  int page;  // -1 if another rank holds it, or it is padding
  int slot;
};

static_assert(TOP_PAGE + 1 == HEADER_WORDS && sizeof(Slot) == 4 * SLOT_WORDS, "the host allocates these");

// That of a row among `rows` rows of new tokens.
__device__ inline Slot slot_in(const Plan& plan, int row, int rows) {
  const Slot slot = reinterpret_cast<const Slot*>(plan.slots)[min(row, rows - 1)];
  return is_planned(plan, plan.header[STORES], row, rows) ? slot : Slot{-1, 0};
}

__device__ inline int page_of(const Plan& plan, int table, int key) {
  return plan.table ? plan.table[table + key / plan.page_size] : table + key;
}

// How many of the first `length` global positions this rank holds.
__device__ inline int local_length(const Plan& plan, int length) {
  length = max(length, 0);
  const int run = plan.interleave.value, turn = plan.ranks * run;
  return length / turn * run + min(max(length % turn - plan.rank * run, 0), run);
}
