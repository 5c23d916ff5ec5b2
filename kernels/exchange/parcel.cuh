// Where a vector of a parcel lies in its [tokens, heads, dim] message.
#pragma once

#include "common/args.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / 32;

// A row is one (token, head). A parcel travels as its vectors and then a word for each, of which those that
// lead a row hold its LSE. A whole message in a send buffer travels as all its vectors, then an LSE word for
// each row.
struct Spot {
  bool exists;
  bool leads_row;  // the first vector of its row in this run
  int token, head, column;
  int vector_at, lse_at;                        // byte offsets in the parcel
  long long vector_in_message, lse_in_message;  // and in the whole message

  __device__ Spot(const Parcels& parcels, unsigned parcel, int index) {
    const int run = index >> parcels.log2_run, in_run = index - (run << parcels.log2_run);
    const unsigned vector = (run * parcels.count + parcel << parcels.log2_run) + in_run;
    const int row = vector / parcels.row_vectors, in_row = vector % parcels.row_vectors;
    token = row / parcels.heads;
    head = row % parcels.heads;
    column = in_row * VEC;
    exists = index >> parcels.log2_vectors == 0 && token < parcels.tokens;
    token += parcels.first_token;
    leads_row = in_run == 0 || in_row == 0;
    vector_at = 16 * index;
    lse_at = (16 << parcels.log2_vectors) + 4 * (index - min(in_run, in_row));
    vector_in_message = 16ll * vector;
    lse_in_message = 16ll * parcels.row_vectors.value * parcels.tokens * parcels.heads.value + 4ll * row;
  }
};
