// Where a vector of a parcel lies in its [tokens, heads, dim] message.
#pragma once

#include "common/args.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / 32;

// A row is one (token, head). A parcel travels as its vectors, then an LSE word for each row that it
// touches. A whole message in a send buffer travels as all its vectors, then an LSE word for each row.
struct Spot {
  bool exists;
  bool leads_row;  // the first vector of its row in this parcel
  int token, head, column;
  int vector_at, lse_at;                        // byte offsets in the parcel
  long long vector_in_message, lse_in_message;  // and in the whole message

  __device__ Spot(const Parcels& parcels, unsigned parcel, int index) {
    const int first = parcel << parcels.log2_vectors, row = (first + index) / parcels.row_vectors;
    token = row / parcels.heads;
    head = row % parcels.heads;
    column = (first + index) % parcels.row_vectors * VEC;
    exists = index >> parcels.log2_vectors == 0 && token < parcels.tokens;
    token += parcels.first_token;
    leads_row = index == 0 || column == 0;
    vector_at = 16 * index;
    lse_at = (16 << parcels.log2_vectors) + 4 * (row - first / parcels.row_vectors);
    vector_in_message = 16ll * (first + index);
    lse_in_message = 16ll * parcels.row_vectors.value * parcels.tokens * parcels.heads.value + 4ll * row;
  }
};
