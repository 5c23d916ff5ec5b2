// Where attention puts the output of a work tile that one CTA finishes alone: in the messages of the exchange
// that follows. Over peer memory those are the other ranks' buffers, so the link works while attention does.
// The exchange then adds the statistics and the rows that had splits. docs/direct.md says why this is safe.
#pragma once

#include "exchange/lamport.cuh"

// Peer memory is closed after a failure, and if padding makes `exchange` step down its ladder.
__device__ inline bool is_open(const Outbox& outbox, const Plan& plan) {
  const SymmetricBuffer& buffer = outbox.buffer;
  return buffer.ranks && (!buffer.control || (*plan.tokens >= outbox.least_tokens) & !*buffer.control);
}

// The reverse of ChunkVector, for rows of ROW_VECTORS. A row lies together in pieces of OUTBOX_PIECE vectors.
template <int ROW_VECTORS>
__device__ inline uint4* place_in(const Outbox& outbox, int token, int head, int vector) {
  const SymmetricBuffer& buffer = outbox.buffer;
  const int rank = head / outbox.heads;
  const unsigned number = (token * outbox.heads.value + head % outbox.heads) * ROW_VECTORS + vector;
  if (!buffer.control) return reinterpret_cast<uint4*>(buffer.send + rank * buffer.slot_bytes) + number;
  const unsigned run = number >> outbox.log2_run, channel = run % outbox.chunks;
  const unsigned index = number - (run - run / outbox.chunks << outbox.log2_run);
  const int offset = LamportChannel::offset(channel, buffer.control[CONTROL_WORDS + channel]);
  return reinterpret_cast<uint4*>(buffer.peers[rank] + offset) + index;
}

// Fetches what `is_open` and `place_in` read, so that a split does not end with trips to L2. It must follow
// pdl_wait(), or it could leave stale round counts in L1.
__device__ inline void prefetch(const Outbox& outbox, const Plan& plan) {
  const unsigned word = 8 * (threadIdx.x % 128);
  if (!outbox.buffer.control || word >= CONTROL_WORDS + outbox.chunks.value) return;
  prefetch_to_l1(outbox.buffer.control + word);
  prefetch_to_l1(plan.tokens);
}
