// Makes a step's stream-K schedule from its lengths and masks. common/work.cuh reads it. A block here
// schedules one chunk of the batch's rows for one attention kernel.
//
// Attention is divided into work tiles: a run of one request's query tokens, times a group of heads. Tiles
// differ in cost, since requests differ in length. So, as in stream-K, the tiles' keys are laid end to end
// on a line, and the line is cut into ranges of equal cost, one for each CTA of the attention kernel. The
// part of a tile that falls in one range is a KV split, and the splits' results are merged afterwards.
//
//   keys of   |  tile 0  |            tile 1            | tile 2 |
//   ranges    |    CTA 0     |    CTA 1    |        CTA 2        |     tile 1 has three splits
//
// With several groups of heads there may be several such lines, each with its own groups and an equal part
// of the grid. All lines are cut at the same places. Groups that need the same keys then read them at the
// same time, so that L2 or a multicast serves all but the first.
#include "common/work.cuh"
#include "plan/tokens.cuh"

constexpr int THREADS = MAX_CTAS;  // a thread finds one CTA's range
using Cost = unsigned long long;

struct Scheduler {
  const Plan& plan;
  const ScheduleParams& params;
  Cost* starts;  // of each run's work tiles on a line
  int first_row;
  int per_run;  // work tiles that a run has on one line
  int line_ctas;
  int runs = 0;

  __device__ int work_tile_index(int line, int on_line) const {
    return (blockIdx.x * params.lines + line) * params.chunk_rows * per_run + on_line;
  }
  __device__ WorkTile& work_tile(int line, int on_line) const {
    return reinterpret_cast<WorkTile*>(plan.work_tiles)[work_tile_index(line, on_line)];
  }

  // What a grain of keys costs this tile.
  __device__ int weight(const WorkTile& tile) const { return ceil_div(tile.rows, params.free_rows); }
  __device__ Cost work(int run) const {
    const WorkTile& first = work_tile(0, run * per_run);
    return Cost(ceil_div(first.end - first.begin, params.grain)) * weight(first);
  }

  // Puts each row's Query in the plan. Without `masks`, the step is causal.
  __device__ void list_queries(const Lengths& lengths, const Mask* masks, int end_row) const {
    for (int row = first_row + threadIdx.x; row < end_row; row += THREADS) {
      const int request = lengths.request_of(row), position = lengths.position_of(request, row);
      const Mask seen = masks ? masks[row] : Mask{window_start(position, params.window), position + 1, 0};
      Mask keys{lengths.keys_before(plan, request, seen.begin), lengths.keys_before(plan, request, seen.end),
                0};
      seen.for_each_hole([&](int at) {
        if (const int key = lengths.key_at(plan, request, at); key >= 0)
          keys.holes |= 1ull << keys.end - 1 - key;
      });
      query_of(plan, row) = {keys, seen, position, lengths.table(request)};
    }
    __syncthreads();
  }

  // Whether a row's keys touch those of the row before. A run ends at a gap, whose pages may not exist.
  __device__ bool touches(int row) const {
    const Mask &own = query_of(plan, row).keys, &before = query_of(plan, row - 1).keys;
    return own.begin <= before.end && before.begin <= own.end;
  }

  // Finds the runs. In a causal step there are no gaps, and a run's keys start and end with its rows'.
  __device__ void list_work_tiles(const Lengths& lengths, bool is_causal, int end_row) {
    const int work_tokens = params.most_picks ? 1 : plan.work_rows / plan.work_heads.value;
    for (int row = first_row + threadIdx.x; row - int(threadIdx.x) < end_row; row += THREADS) {
      const int request = row < end_row ? lengths.request_of(row) : 0;
      const int into = (row - max(first_row, lengths.rows_before(request))) % work_tokens;
      const bool leads = row < end_row && (into == 0 || (!is_causal && !touches(row)));
      const int run = sum_before(int(leads), runs);
      if (!leads) continue;
      const int most = min(work_tokens - into, min(lengths.rows_before(request + 1), end_row) - row);
      int tokens = is_causal ? most : 1;
      int begin = query_of(plan, row).keys.begin, end = query_of(plan, row + tokens - 1).keys.end;
      for (; tokens < most && touches(row + tokens); ++tokens) {
        const Mask& next = query_of(plan, row + tokens).keys;
        begin = min(begin, next.begin), end = max(end, next.end);
      }
      if (params.most_picks)
        end = max(1, min(end - begin, ceil_div(params.most_picks, plan.ranks))), begin = 0;
      for (int group = 0; group < per_run * params.lines; ++group) {
        const int head = group * plan.work_heads.value;
        work_tile(group % params.lines, run * per_run + group / params.lines) = {
            lengths.table(request),
            row - first_row,
            tokens * plan.work_heads.value,
            head,
            row,
            begin,
            end,
            (params.first_head + head) / params.heads_per_kv};
      }
    }
    __syncthreads();
  }

  // How a line is cut: `range` is the cost that each CTA gets. If `padding` is 0, a fixed charge for starting
  // is added to each tile's cost. Otherwise that cost is rounded up to a multiple of `padding`, so that no
  // range holds part of one tile and part of another.
  struct Division {
    Cost range, padding;
  };

  __device__ Division divide() const {
    __shared__ Cost total, longest, least, padded_range;
    if (threadIdx.x == 0) total = 0, longest = 1, least = params.least_range, padded_range = ~0ull;
    __syncthreads();
    for (int run = threadIdx.x; run < runs; run += THREADS) {
      atomicAdd(&total, work(run) * per_run);
      atomicMax(&longest, work(run));
      atomicMax(&least, weight(work_tile(0, run * per_run)));
    }
    __syncthreads();
    const int tiles = runs * per_run, each = ceil_div(tiles, line_ctas);
    const auto even_range = [&](Cost cost) { return max(least, (cost + line_ctas - 1) / line_ctas); };
    const Cost range = even_range(total + Cost(params.charge) * tiles);
    // Padding saves starts and merges, so it may cost a little more. With sparse attention over gathered keys
    // it also keeps all CTAs at about the same position, so that one's keys are in L2 for the next.
    const bool sweeps = params.most_picks && !plan.table;
    const Cost limit = range + (sweeps ? range / 8 : min(range / 25, 4ull * params.charge));
    if (each > 1) {
      if (each * (longest + params.charge) <= limit + params.charge) return {each * longest, longest};
      return {range, 0};
    }
    // Each warp tries one range.
    const Cost tried = even_range(total) + (limit - even_range(total)) * (threadIdx.x / 32) / 31;
    int blocks = 0;
    for (int run = threadIdx.x % 32; run < runs; run += 32) blocks += parts(run, tried) * per_run;
    for (int bit = 1; bit < 32; bit *= 2) blocks += __shfl_xor_sync(WHOLE_WARP, blocks, bit);
    if (blocks <= line_ctas && threadIdx.x % 32 == 0) atomicMin(&padded_range, tried);
    __syncthreads();
    return padded_range <= limit ? Division{padded_range, padded_range} : Division{range, 0};
  }

  __device__ int parts(int run, Cost part) const { return max(1ull, (work(run) + part - 1) / part); }

  // Where this thread's CTA starts on a line: (tile, key offset).
  __device__ int2 cut(const Division& division) const {
    const auto cost = [&](int run) {
      return division.padding ? parts(run, division.padding) * division.padding : params.charge + work(run);
    };
    Cost total = 0;
    for (int run = threadIdx.x; run - int(threadIdx.x) < runs; run += THREADS) {
      const Cost start = sum_before(run < runs ? cost(run) * per_run : 0, total);
      if (run < runs) starts[run] = start;
    }
    __syncthreads();
    const Cost mark = threadIdx.x * division.range, charge = division.padding ? 0 : params.charge;
    if (mark >= total) return {runs * per_run, 0};
    const int run = first_above(starts, runs, mark) - 1;
    const Cost into_run = mark - starts[run], into_tile = max(into_run % cost(run), charge) - charge;
    return {run * per_run + int(into_run / cost(run)),
            int(into_tile / weight(work_tile(0, run * per_run))) * params.grain};
  }

  __device__ void write_ranges(const int2* cuts) const {
    if (threadIdx.x >= plan.ctas) return;
    const int line = threadIdx.x / line_ctas, block = threadIdx.x % line_ctas;
    CtaRange range = {};
    if (line < params.lines && cuts[block].x < runs * per_run) {
      const int2 from = cuts[block], to = block + 1 < line_ctas ? cuts[block + 1] : int2{runs * per_run, 0};
      range = {{work_tile_index(line, from.x), from.y},
               {work_tile_index(line, to.x), to.y},
               work_tile(line, from.x)};
    }
    reinterpret_cast<CtaRange*>(plan.ranges)[blockIdx.x * plan.ctas + threadIdx.x] = range;
  }

  // Tells the merge where each row's splits lie. `order` is twice each CTA's first tile, plus 1 if an earlier
  // CTA began that tile. It is sorted, so the CTAs that continue a tile are found by bisection.
  __device__ void write_splits(const unsigned* order) const {
    const int groups = per_run * params.lines;
    for (int i = threadIdx.x; i < runs * groups; i += THREADS) {
      const int line = i % params.lines, on_line = i / params.lines;
      const int second = first_above(order, line_ctas, 2u * on_line);
      const int count = 1 + first_above(order, line_ctas, 2u * on_line + 1) - second;
      const WorkTile own = work_tile(line, on_line);
      int2* entry = reinterpret_cast<int2*>(plan.splits) + (first_row + own.token) * groups + i % groups;
      for (int row = 0; row < own.rows; row += plan.work_heads.value, entry += groups)
        *entry = {row * (plan.ctas - 1) + line * line_ctas + second - 1, count};
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    schedule(const int* words, int requests, const int* masks, const __grid_constant__ Schedules schedules) {
  const auto& [plan, params, scratch] = schedules.each[blockIdx.y];
  __shared__ int2 cuts[THREADS];
  __shared__ unsigned order[THREADS];
  const Lengths lengths{words, requests};
  const int tokens = lengths.tokens(), first_row = blockIdx.x * params.chunk_rows;
  if (threadIdx.x == 0) *plan.tokens = tokens;
  Scheduler scheduler{plan,
                      params,
                      scratch + blockIdx.x * params.chunk_rows,
                      first_row,
                      plan.heads / plan.work_heads.value / params.lines,
                      plan.ctas / params.lines};
  const int stores = plan.table && blockIdx.y == 0 ? plan.header[STORES] : 0;  // all plans share the slots
  for (int row = blockIdx.x * THREADS + threadIdx.x; row < stores; row += gridDim.x * THREADS)
    reinterpret_cast<Slot*>(plan.slots)[row] = lengths.slot_of_new_token(plan, row);
  const int end_row = first_row + min(tokens - first_row, params.chunk_rows);
  scheduler.list_queries(lengths, reinterpret_cast<const Mask*>(masks), end_row);
  scheduler.list_work_tiles(lengths, !masks, end_row);
  const int2 cut = cuts[threadIdx.x] = scheduler.cut(scheduler.divide());
  order[threadIdx.x] = 2u * cut.x + (cut.y > 0);
  const bool splits = __syncthreads_or(cut.y > 0);
  if (threadIdx.x == 0) plan.tokens[1 + blockIdx.x] = splits;
  scheduler.write_ranges(cuts);
  scheduler.write_splits(order);
}

// It follows `schedule`, without PDL, and so starts only when all of the plan is visible. Kernels under PDL
// read the plan before they wait, and CUDA promises them nothing of the kernel just before them.
extern "C" __global__ void __launch_bounds__(32) publish() {}
