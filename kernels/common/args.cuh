// The structs that kernels take as arguments.
//
// The launcher (dcp_cupy/_ops/cuda/abi.py) reads this file to pack and check them, so keep to one
// `type name;` or `type name[N];` a line. An argument given as None arrives as all zero bits.
//
// Constants in capitals that no source defines come as -D options, from dcp_cupy/_constants.py.
#pragma once

#include "common/elem.cuh"

// An array with any strides, in bytes. `data` is null if the array is absent.
template <class T, int N>
struct View {
  char* data;
  long long stride[N];

  // The address of the element, or of the sub-array, with these leading indices.
  template <class... Index>
  __device__ char* at(Index... index) const {
    char* address = data;
    int axis = 0;
    ((address += index * stride[axis++]), ...);
    return address;
  }

  template <class... Index>
  __device__ T& operator()(Index... index) const {
    static_assert(sizeof...(Index) == N, "one index per axis");
    return *reinterpret_cast<T*>(at(index...));
  }
};

// A number to divide by with one multiplication. The dividend must not be negative.
struct Divisor {
  int value;
  unsigned multiplier;
  int shift;
};

__device__ inline int operator/(unsigned n, const Divisor& d) {
  return (__umulhi(n, d.multiplier) + n) >> d.shift;
}
__device__ inline int operator%(unsigned n, const Divisor& d) { return n - n / d * d.value; }

// Positions are dealt to the ranks in turn, `interleave` at a time.
struct Dealing {
  Divisor ranks;
  Divisor interleave;
  int rank;
};

__device__ inline int owner_of(const Dealing& d, unsigned position) {
  return position / d.interleave % d.ranks;
}

__device__ inline int local_index(const Dealing& d, unsigned position) {
  return position / d.interleave / d.ranks * d.interleave.value + position % d.interleave;
}

__device__ inline int position_of(const Dealing& d, int rank, unsigned index) {
  return index + (index / d.interleave * (d.ranks.value - 1u) + rank) * d.interleave.value;
}

// A buffer that every rank has alike. Message p goes to rank p, and slot p of `recv` comes from rank p.
struct SymmetricBuffer {
  unsigned long long peers[MAX_PEERS];  // with peer memory: this rank's slot in each rank's `recv`
  unsigned char* send;                  // otherwise: a slot for each message, which a collective delivers
  unsigned char* recv;
  unsigned* control;  // with peer memory: CONTROL_WORDS, then each channel's round count
  int* status;
  long long slot_bytes;
  long long timeout_ns;
  int ranks;
  int rank;
  int owns_gpu;  // whether kernels may fill the GPU while one of them waits for a peer
};

// A [tokens, heads, dim] message, cut into chunks of 16-byte vectors. A block takes a chunk at a time.
struct Chunks {
  int first_token;
  int tokens;
  Divisor heads;
  int dim;
  Divisor row_vectors;
  int messages;      // one per rank, or 1 if every rank gets the same
  int count;         // chunks per message
  int log2_vectors;  // per chunk: at most the block size
  int log2_run;      // vectors that lie together; a chunk with several runs gets them dealt in turn
  int log2_lanes;    // of a warp, that share the splits of one vector
};

// One message, cut for ever fewer rows, so that a kernel can leave out those that turn out to be padding.
struct Ladder {
  Chunks steps[LADDER_STEPS];
  int count;
};

// The messages of the exchange that follows attention. See exchange/outbox.cuh.
struct Outbox {
  SymmetricBuffer buffer;  // all zeros if there is no outbox
  Divisor heads;           // in a message
  Divisor chunks;          // with peer memory: as `count` in Chunks
  int log2_run;            // likewise
  int least_tokens;        // with fewer planned tokens than this, the exchange takes another cut
};

struct Stats;

// Where attention leaves its results. See attend/results.cuh.
struct Results {
  Elem* out;
  Stats* stats;
  Elem* extra_out;
  Stats* extra_stats;
  Outbox outbox;
};

// One step's work. The arrays stay where they are, so a captured graph sees every later plan.
struct Plan {
  int* tokens;  // the step's query tokens (later rows are padding), then whether each row chunk has splits
  int* ranges;  // [row chunks, CTAs] of CtaRange
  int* work_tiles;   // see WorkTile
  const int* table;  // page ids, request after request; null if keys lie one after the other, a page each
  int* header;       // see HeaderWord; the step's Lengths follow it
  int* slots;        // [new tokens] of Slot
  int* queries;      // [tokens] of Query
  int* splits;       // [tokens, heads / work_heads] of (row of the second split, split count)
  int* status;
  int ranks;
  int rank;
  Divisor interleave;
  Divisor page_size;
  int heads;
  Divisor work_heads;  // query heads in a work tile
  int work_rows;       // the most query rows in a work tile
  int ctas;            // of the attention kernel
};

// What plan/schedule.cu needs to know of the attention kernel that it schedules.
struct ScheduleParams {
  int lines;
  int chunk_rows;
  int grain;        // keys are cut at multiples of this, and costs are counted in these
  int free_rows;    // up to this many rows, a key costs what reading it costs
  int charge;       // what it costs to start and finish a split
  int least_range;  // the least cost that is worth a CTA
  int most_picks;   // 0 unless the attention is sparse
  int window;
  int first_head;  // head h reads KV head (first_head + h) / heads_per_kv
  int heads_per_kv;
};

struct Schedule {
  Plan plan;
  ScheduleParams params;
  unsigned long long* scratch;  // a word for each row
};

// One for each of a layer's attention kernels.
struct Schedules {
  Schedule each[MAX_SCHEDULES];
};

// The rows of a batch that one launch takes. Its arrays start at row `first`.
struct Rows {
  int* picks;  // for sparse attention: [rows, 1 + most_picks] of (page, local key), after a count
  int most_picks;
  int first;
  int chunk;  // which chunk of the batch they are
  int batch;  // the rows of the whole batch, padding included
};

// This rank's results for all heads, as a merge reads them. See exchange/partials.cuh.
struct Partials {
  View<Elem, 3> out;        // the first split
  View<float, 2> lse;       // a caller's
  View<int, 1> local_lens;  // likewise; may be absent
  const Stats* stats;       // our attention's, as is the rest
  const Elem* extra_out;
  const Stats* extra_stats;
  Plan plan;
  Rows rows;
  int are_sent;  // whether the output of rows with only one split is in the outbox
};

// The positions that sparse attention is limited to, and where this rank's share of them goes.
struct Picking {
  View<int, 2> positions;
  // If the keys have been gathered, for each row: the first position of them, their number, and for each rank
  // what turns a local index into a page.
  View<long long, 2> gathered;
  Rows rows;
  int count;  // of rows
  int width;
  Dealing dealing;
};

struct Stored;  // an element or a byte, as the format of the cache or the queries has it

// What is added to a score, by how far the key lies behind the query.
struct Bias {
  View<Stored, 4> values;  // [ranks, tokens, heads per rank, width] of float or Elem
  Divisor heads_per_rank;
  int width;
  int is_float;
};

// How a dot product becomes a score.
struct Scoring {
  const float* slopes;       // ALiBi, for each head; may be null
  const float* head_scales;  // as in Cache
  float scale;
  float value_scale;
  float softcap;  // 0 for none
  float scale_over_softcap;
  Bias bias;
};

// One layer's paged cache, as two arrays of [pages, page size, KV heads, width]. Attention takes it as
// keys and values. Kernels that move tokens take it as a token's two parts, which for MLA are others.
struct Cache {
  View<Stored, 4> k;
  View<Stored, 4> v;
  const float* head_scales;  // [KV heads, 2], in the place of the next two; may be null
  float k_scale;
  float v_scale;
  int pages;
  int heads;
  int k_dim;
  int v_dim;
};

// Caches of one kind, each as its tokens' two parts.
struct Caches {
  Cache each[MAX_CACHES];
};

// The queries of an indexer's launch.
struct IndexQueries {
  View<Stored, 3> values;
  View<float, 2> weights;
  int rows;
  int heads;
  int is_fp8;
};

// The rows that top-k chooses from. select/candidates.cuh reads them.
struct Ranking {
  View<Elem, 2> scores;                // this rank's, of which each row has
  View<int, 1> lengths;                // this many,
  const int* masks;                    // of which only those count that any [rows] of Mask see;
  const unsigned long long* gathered;  // or else [ranks, rows, k] of Candidate
  unsigned long long* lists;           // [rows, pitch] of Candidate, for rows that are longer than a tile
  long long pitch;
  int* status;
  int rows;
  int width;
  Divisor k;
  Dealing dealing;
};

// The driver's description of an array, for TMA.
struct alignas(64) TensorMap {
  unsigned long long words[16];
};

// A cache as TMA reads it. See kv/tma.cuh.
struct TmaMaps {
  TensorMap k;
  TensorMap v;
  int rows;
  int padding[15];
};

// Attention states to merge, each with the factor that takes its LSE to the base of the result.
struct States {
  View<Elem, 3> out[MAX_STATES];
  View<float, 2> lse[MAX_STATES];
  float rebase[MAX_STATES];
  int count;
};

// Numbers from the host. A few travel with the arguments, which spares the host an upload.
struct Table {
  const long long* uploaded;  // null if they are all in `own`
  long long own[TABLE_WORDS];
};

__device__ inline const long long* words_of(const Table& table) {
  return table.uploaded ? table.uploaded : table.own;
}

struct Strided;  // bytes of an array that need not be contiguous

// An array that gathered rows go to. A row is `runs` runs of contiguous bytes.
struct Target {
  Strided* data;
  long long row_stride;
  long long run_stride;
  long long offset;  // of the array's rows in a rank's slot
  int runs;
  int run_bytes;
  int unit;  // the largest power of two, up to 16, that every address is a multiple of
};

struct Targets {
  Target each[MAX_TARGETS];
};

// One buffer from each rank of this process.
struct Sources {
  unsigned long long address[MAX_RANKS];
  int count;
};
