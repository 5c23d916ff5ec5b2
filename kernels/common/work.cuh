// The work list as attention kernels read it: units, and the pieces of them that a block takes.
// plan/schedule.cu makes it.
//
// Defines: SPARSE, 1 if each unit is one token whose keys are those that select/compact.cuh picked.
#pragma once

#include "common/args.cuh"
#include "common/softmax.cuh"
#include "common/status.cuh"

// A query token. Padding has -1 for its page and its position.
struct alignas(16) Token {
  int page;  // of its own key; -1 if another rank holds it
  int slot;
  int table;  // where its request's page ids start
  int position;
};

// The token in a row of a batch of `rows` rows. If the plan does not fit the batch, all rows are padding.
__device__ inline Token token_in(const Plan& plan, int row, int rows) {
  const int planned = *plan.tokens;
  const Token token = reinterpret_cast<const Token*>(plan.slots)[min(row, rows - 1)];
  if (planned > rows) report(plan.status, TOO_FEW_ROWS);
  return row < planned && planned <= rows ? token : Token{-1, 0, 0, -1};
}

__device__ inline int page_of(const Plan& plan, int table, int key) {
  return plan.table ? plan.table[table + key / plan.page_size] : table + key;
}

__device__ inline int2* picks_of(const Rows& rows, int row) {
  return reinterpret_cast<int2*>(rows.picks) + row * (1ll + rows.most_picks) + 1;
}

// Query rows that read the same keys: some tokens of one request, times `plan.unit_heads` heads.
struct alignas(16) Unit {
  int table;     // where the request's page ids start
  int token;     // the first token's row in its chunk
  int rows;      // token after token, head after head
  int head;      // the first query head
  int position;  // the first token's global position
  int begin;     // local keys [begin, end)
  int end;
  int kv_head;
};

// A block's work, from one (unit, key offset) up to another.
struct Share {
  int2 from, to;
  Unit first;  // a copy, which saves a trip to memory as the kernel starts
};

// This block's place in the work list. The blocks of a cluster have the same place in its sibling lines.
__device__ inline unsigned block_number() {
  return blockIdx.x % CLUSTER * (gridDim.x / CLUSTER) + blockIdx.x / CLUSTER;
}

// How many of the first `length` global positions this rank holds.
__device__ inline int local_length(const Plan& plan, int length) {
  length = max(length, 0);
  const int turn = plan.ranks * plan.interleave;
  const int into_turn = length % turn - plan.rank * plan.interleave;
  return length / turn * plan.interleave + min(max(into_turn, 0), plan.interleave);
}

// A unit, cut down to the keys that this block takes.
struct Piece : Unit {
  bool continues;     // whether an earlier block took the unit's first keys
  const int2* picks;  // with SPARSE, what `begin` and `end` count

  // A unit that is far from full is the only one of its request and KV head, as in decode. Twin blocks
  // have a token's every head between them.
  __device__ bool reads_keys_alone(const Plan& plan) const {
    return CLUSTER > 1 || 2 * rows <= plan.unit_rows;
  }

  __device__ int token_of(const Plan& plan, int row) const { return token + row / plan.unit_heads; }
  __device__ int head_of(const Plan& plan, int row) const { return head + row % plan.unit_heads; }
};

// The queries as the all-gather leaves them: [ranks, tokens, heads per rank, width].
struct Queries {
  const View<Elem, 4>& view;
  int heads_per_rank;

  __device__ const char* row(const Plan& plan, const Piece& piece, int row) const {
    const int head = piece.head_of(plan, row);
    return view.at(head / heads_per_rank, piece.token_of(plan, row), head % heads_per_rank);
  }
};

// A unit's first piece goes to the dense [tokens, heads] rows. Each block but the first may continue one
// unit, and has `plan.unit_rows` extra rows for that. Rows are padded to whole vectors.
struct Results {
  Elem* out;
  float* lse;
  Elem* extra_out;
  float* extra_lse;
  int dim;

  __device__ Elem* out_row(const Plan& plan, const Piece& piece, int row) const {
    return (piece.continues ? extra_out : out) + index(plan, piece, row) * round_up(dim, VEC);
  }

  __device__ float& lse_of(const Plan& plan, const Piece& piece, int row) const {
    return (piece.continues ? extra_lse : lse)[index(plan, piece, row)];
  }

 private:
  __device__ long long index(const Plan& plan, const Piece& piece, int row) const {
    if (piece.continues) return (block_number() - 1) * plan.unit_rows + row;
    return 1ll * piece.token_of(plan, row) * plan.heads + piece.head_of(plan, row);
  }
};

// Calls `attend(piece, is_first)` for this block's pieces; for none if the plan does not fit the batch,
// or leaves this chunk to padding.
template <class Attend>
__device__ inline void for_each_piece(const Plan& plan, const Rows& rows, Attend attend) {
  const Share share = reinterpret_cast<const Share*>(plan.shares)[rows.chunk * gridDim.x + block_number()];
  const int2 from = share.from, to = share.to;
  const int planned = *plan.tokens,
            stop = planned > rows.batch || planned <= rows.first ? 0 : to.x + (to.y > 0);
  Unit unit = share.first;
  for (int index = from.x; index < stop; ++index) {
    if (index > from.x) unit = reinterpret_cast<const Unit*>(plan.units)[index];
    Piece piece{unit, index == from.x && from.y > 0};
    if (index == to.x) piece.end = piece.begin + to.y;
    if (index == from.x) piece.begin += from.y;
    if (SPARSE) {
      // The plan could only guess how many keys this rank would hold, so its cuts are stretched to fit.
      follow_prior_kernel();
      piece.picks = picks_of(rows, piece.token);
      const int count = piece.picks[-1].x;
      const auto stretch = [&](int key) {
        return min(count, round_up(int(1.f * key * count / unit.end), 64));
      };
      piece.begin = stretch(piece.begin);
      piece.end = piece.end < unit.end ? stretch(piece.end) : count;
    }
    attend(piece, index == from.x);
    unit = {};  // so that it takes no registers meanwhile
  }
}
