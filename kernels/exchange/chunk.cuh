// Where a vector of a chunk lies in its [tokens, heads, dim] message.
#pragma once

#include "common/args.cuh"

constexpr int THREADS = BLOCK_THREADS;
constexpr int WARPS = THREADS / 32;
static_assert(CHUNK_BYTES == THREADS * (16 + 8), "a vector and a pair of words for each thread");

// A row is one (token, head). A chunk travels as its vectors and then 8 bytes for each, of which those that
// lead a row hold its Stats. A whole message in a send buffer travels as all its vectors, then the Stats of
// each row.
struct ChunkVector {
  bool exists;
  bool leads_row;  // the first vector of its row in this run
  int token, head, column;
  int vector_at, stats_at;                        // byte offsets in the chunk
  long long vector_in_message, stats_in_message;  // and in the whole message

  __device__ ChunkVector(const Chunks& chunks, unsigned chunk, int index) {
    const int run = index >> chunks.log2_run, in_run = index - (run << chunks.log2_run);
    const unsigned vector = (run * chunks.count + chunk << chunks.log2_run) + in_run;
    const int row = vector / chunks.row_vectors, in_row = vector % chunks.row_vectors;
    token = row / chunks.heads;
    head = row % chunks.heads;
    column = in_row * VEC;
    exists = index >> chunks.log2_vectors == 0 && token < chunks.tokens;
    token += chunks.first_token;
    leads_row = in_run == 0 || in_row == 0;
    vector_at = 16 * index;
    stats_at = (16 << chunks.log2_vectors) + 8 * (index - min(in_run, in_row));
    vector_in_message = 16ll * vector;
    stats_in_message = 16ll * chunks.row_vectors.value * chunks.tokens * chunks.heads.value + 8ll * row;
  }
};
