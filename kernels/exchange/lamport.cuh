// Moves chunks through peer memory by the Lamport protocol. docs/direct.md says why this is safe.
//
// There are no flags. A word that has not arrived holds SENTINEL, the reader polls until it sees anything
// else, and then it puts SENTINEL back. Block b of every rank is channel b, and talks only to block b of the
// other ranks, in rounds: it writes one chunk to each peer and reads one from each. Rounds take turns between
// two buffers, and a channel's round count lives on the device, so that a graph can go on where it stopped.
// Attention may write part of a round ahead of its block: see outbox.cuh.
#pragma once

#include "common/args.cuh"
#include "common/status.cuh"
#include "common/vector.cuh"

// A NaN in float32, and two NaNs in either 16-bit type. Data with these bits travels as SENTINEL - 1, which
// is such a NaN too.
constexpr unsigned SENTINEL = 0xffffffffu;

__device__ inline bool arrived(uint2 v) { return max(v.x, v.y) != SENTINEL; }
__device__ inline bool arrived(uint4 v) { return max(max(v.x, v.y), max(v.z, v.w)) != SENTINEL; }

class LamportChannel {
 public:
  // Once a wait has expired, nothing more is sent and every result is NaN, in later launches too.
  bool failed = false;

  __device__ explicit LamportChannel(const SymmetricBuffer& buffer) : buffer(buffer) {
    if (buffer.owns_gpu) pdl_launch_dependents();
  }

  // Waits for the previous kernel. Every thread calls it before it touches the channel or any input, as late
  // as it can; further calls do nothing.
  __device__ void start() {
    if (started) return;
    started = true;
    pdl_wait();
    failed = load_system_word(buffer.control);
    round = buffer.control[CONTROL_WORDS + blockIdx.x];
  }

  // The rank that comes at `place` in this one's order of sending. That starts with the next rank, so that
  // the ranks do not all write to the same GPU at once, and ends with this one.
  __device__ int in_turn(int place) const { return wrapped(buffer.rank + 1 + place, buffer.ranks); }

  __device__ void send(int rank, int at, uint2 v) const {
    if (!failed) store_system(destination(rank) + at, uint2{not_sentinel(v.x), not_sentinel(v.y)});
  }

  __device__ void send(int rank, int at, uint4 v) const {
    const uint4 safe = {not_sentinel(v.x), not_sentinel(v.y), not_sentinel(v.z), not_sentinel(v.w)};
    if (!failed) store_system(destination(rank) + at, safe);
  }

  __device__ uint2 peek_pair(int rank, int at) const { return load_system_pair(source(rank) + at); }
  __device__ uint4 peek_vector(int rank, int at) const { return load_system_vector(source(rank) + at); }
  __device__ void reset_pair(int rank, int at) const {
    store_system(source(rank) + at, uint2{SENTINEL, SENTINEL});
  }
  __device__ void reset_vector(int rank, int at) const { store_system(source(rank) + at, splat(SENTINEL)); }

  // Calls `look()`, which returns a rank whose data is missing or else -1, until it is all there or the
  // deadline passes.
  template <class Look>
  __device__ void await(Look look) {
    long long deadline = 0;
    for (unsigned tries = 1;; ++tries) {
      const int missing = look();
      if (missing < 0 || failed) return;
      if (tries % 2048) continue;
      if (!deadline) deadline = clock_ns() + buffer.timeout_ns;
      if (load_system_word(buffer.control)) {
        failed = true;
      } else if (clock_ns() > deadline || host_gives_up()) {
        failed = true;
        store_system(buffer.control, 1u);
        report(buffer.status, SILENT_RANK, 1 + missing);
      }
    }
  }

  // Runs `exchange(chunk)` for this channel's chunks, a round each. The whole block must call it.
  // It returns false if the chunk and all later ones are padding, which all ranks then leave out.
  // ONCE promises that there are no more chunks than channels.
  template <bool ONCE = false, class Exchange>
  __device__ void run(int chunks, int channels, Exchange exchange) {
    for (int chunk = blockIdx.x; chunk < chunks; chunk += channels) {
      if (!exchange(chunk)) break;
      end_round();
      if (ONCE || chunk + channels >= chunks) break;
      fence();
    }
    if (threadIdx.x == 0) buffer.control[CONTROL_WORDS + blockIdx.x] = round;
  }

  // For an `exchange` whose message does not fit one chunk. The whole block must call it.
  __device__ void next_round() { end_round(), fence(); }

  // Where a channel's chunk of some round lies in a rank's slot.
  __device__ static int offset(int channel, unsigned round) {
    return (2 * channel + round % 2) * CHUNK_BYTES;
  }

 private:
  const SymmetricBuffer& buffer;
  bool started = false;
  unsigned round = 0;

  // The host's word is far away, and thousands of threads that polled it would crowd the link that the data
  // needs. So in each millisecond only the first thread to ask goes to look.
  __device__ bool host_gives_up() const {
    unsigned* last_look = buffer.control + 1;
    const unsigned now = clock_ns() >> 20;
    return load_system_word(last_look) != now && atomicExch(last_look, now) != now &&
           load_system_word(buffer.status + GIVE_UP);
  }

  __device__ void end_round() {
    ++round;
    failed = __syncthreads_or(failed);
  }

  // It releases the last round's resets to the peers, and acquires theirs of the round before. Between
  // launches the kernel boundary does this.
  __device__ static void fence() {
    fence_system();
    __syncthreads();
  }

  __device__ static unsigned not_sentinel(unsigned word) { return min(word, SENTINEL - 1); }
  __device__ int offset() const { return offset(blockIdx.x, round); }
  __device__ char* destination(int rank) const { return (char*)buffer.peers[rank] + offset(); }
  __device__ char* source(int rank) const { return (char*)buffer.recv + rank * buffer.slot_bytes + offset(); }
};
