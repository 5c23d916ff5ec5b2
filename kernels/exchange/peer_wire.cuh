// Moves parcels through peer memory. docs/direct.md says why this is safe across NVLink.
//
// Block b of every rank is channel b: it talks only to block b of the other ranks, in rounds. In a round
// it writes one parcel to each peer and reads one from each. A word that has not arrived holds VACANT, so
// the data is its own flag; the reader sets each word back once it has it. Rounds take turns between two
// buffers, and a channel's round count lives on the device.
#pragma once

#include "common/status.cuh"
#include "common/vector.cuh"
#include "exchange/parcel.cuh"

// A NaN in float32, and two NaNs in either 16-bit type. Data with these bits travels as VACANT - 1, which
// is such a NaN too.
constexpr unsigned VACANT = 0xffffffffu;
constexpr int BUFFER_BYTES = THREADS * (16 + 4);

__device__ inline bool arrived(unsigned word) { return word != VACANT; }
__device__ inline bool arrived(uint4 v) { return max(max(v.x, v.y), max(v.z, v.w)) != VACANT; }

class PeerWire {
 public:
  // Once a wait has expired, nothing more is sent and every result is NaN, in later launches too.
  bool failed = false;

  __device__ explicit PeerWire(const Mailbox& box) : box(box) {
    if (box.greedy) admit_next_kernel();
  }

  // Waits for the kernel ahead. Every thread calls it before it touches the wire or any input, as late as
  // it can; further calls do nothing.
  __device__ void start() {
    if (started) return;
    started = true;
    wait_for_prior_kernel();
    failed = load_system_word(box.control);
    round = box.control[1 + blockIdx.x];
  }

  __device__ void send(int rank, int at, unsigned word) const {
    if (!failed) store_system(destination(rank) + at, unmistakable(word));
  }

  __device__ void send(int rank, int at, uint4 v) const {
    const uint4 safe = {unmistakable(v.x), unmistakable(v.y), unmistakable(v.z), unmistakable(v.w)};
    if (!failed) store_system(destination(rank) + at, safe);
  }

  __device__ unsigned peek_word(int rank, int at) const { return load_system_word(source(rank) + at); }
  __device__ uint4 peek_vector(int rank, int at) const { return load_system_vector(source(rank) + at); }
  __device__ void vacate_word(int rank, int at) const { store_system(source(rank) + at, VACANT); }
  __device__ void vacate_vector(int rank, int at) const { store_system(source(rank) + at, splat(VACANT)); }

  // Calls `look()`, which returns a rank whose data is missing or else -1, until it is all there or the
  // deadline passes.
  template <class Look>
  __device__ void await(Look look) {
    long long deadline = 0;
    for (unsigned tries = 1;; ++tries) {
      const int missing = look();
      if (missing < 0 || failed) return;
      if (tries % 2048) continue;
      if (!deadline) deadline = clock_ns() + box.patience_ns;
      if (load_system_word(box.control)) {
        failed = true;
      } else if (clock_ns() > deadline || load_system_word(box.status + GIVE_UP)) {
        failed = true;
        store_system(box.control, 1u);
        report(box.status, SILENT_RANK, 1 + missing);
      }
    }
  }

  // Runs `exchange(parcel)` for this channel's parcels, a round each. The whole block must call it.
  // ONCE promises that there are no more parcels than channels.
  template <bool ONCE = false, class Exchange>
  __device__ void run(int parcels, int channels, Exchange exchange) {
    for (int parcel = blockIdx.x; parcel < parcels; parcel += channels) {
      exchange(parcel);
      ++round;
      failed = __syncthreads_or(failed);
      if (ONCE || parcel + channels >= parcels) break;
      // Between launches the kernel boundary does this. The fence releases this round's vacating to the
      // peers, and acquires theirs of the round before.
      fence_system();
      __syncthreads();
    }
    if (threadIdx.x == 0) box.control[1 + blockIdx.x] = round;
  }

 private:
  const Mailbox& box;
  bool started = false;
  unsigned round = 0;

  __device__ static unsigned unmistakable(unsigned word) { return min(word, VACANT - 1); }
  __device__ int buffer() const { return (2 * blockIdx.x + round % 2) * BUFFER_BYTES; }
  __device__ char* destination(int rank) const { return (char*)box.peers[rank] + buffer(); }
  __device__ char* source(int rank) const { return (char*)box.inbox + rank * box.slot_bytes + buffer(); }
};
