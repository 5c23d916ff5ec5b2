// Makes a step's work list from its lengths, a block for each chunk of rows. common/work.cuh reads it.
//
// A run is some tokens of one request, and has a unit for each group of heads. The groups are dealt to
// lines, and each line gets an equal part of the grid. On a line the units' keys are laid end to end, and
// cut into equal shares. All lines are cut alike, so groups that read the same tokens read them at the same
// time. Costs are counted in grains of keys.
#include "plan/tokens.cuh"

constexpr int THREADS = 1024;  // and the most blocks of an attention kernel
using Cost = unsigned long long;

struct Scheduler {
  const Plan& plan;
  const Cutting& cutting;
  Cost* starts;  // of each run's units on a line
  int first_row, per_run, line_blocks;
  int runs = 0;

  __device__ int unit_index(int line, int on_line) const {
    return (blockIdx.x * cutting.lines + line) * cutting.most_runs * per_run + on_line;
  }
  __device__ Unit& unit(int line, int on_line) const {
    return reinterpret_cast<Unit*>(plan.units)[unit_index(line, on_line)];
  }

  __device__ int weight(const Unit& unit) const { return ceil_div(unit.rows, cutting.free_rows); }
  __device__ Cost work(int run) const {
    const Unit& first = unit(0, run * per_run);
    return Cost(ceil_div(first.end - first.begin, cutting.grain)) * weight(first);
  }

  // Finds the runs, and where each new token goes.
  __device__ void list_units(const Lengths& lengths, int end_row) {
    const int unit_tokens = cutting.most_picks ? 1 : plan.unit_rows / plan.unit_heads.value;
    for (int row = first_row + threadIdx.x; row - int(threadIdx.x) < end_row; row += THREADS) {
      const int request = row < end_row ? lengths.request_of(row) : 0;
      const bool leads =
          row < end_row && (row - max(first_row, lengths.rows_before(request))) % unit_tokens == 0;
      const int run = sum_before(int(leads), runs);
      if (row >= end_row) continue;
      const auto [page, slot, table, position] = lengths.place(plan, request, row);
      if (!leads) continue;
      const int tokens = min(unit_tokens, min(lengths.rows_before(request + 1), end_row) - row);
      int begin = lengths.keys_before(plan, request, max(position + 1, 0) - cutting.window);
      int end = lengths.keys_before(plan, request, position + tokens);
      if (cutting.most_picks)
        end = max(1, min(end - begin, ceil_div(cutting.most_picks, plan.ranks))), begin = 0;
      for (int group = 0; group < per_run * cutting.lines; ++group) {
        const int head = group * plan.unit_heads.value;
        unit(group % cutting.lines, run * per_run + group / cutting.lines) = {
            table,
            row - first_row,
            tokens * plan.unit_heads.value,
            head,
            position,
            begin,
            end,
            (cutting.first_head + head) / cutting.heads_per_kv};
      }
    }
    __syncthreads();
  }

  // A block's share of a line. If `padding` is 0, every unit starts with a charge. Otherwise each is padded
  // to a multiple of it, so that no share holds part of one unit and part of another.
  struct Division {
    Cost share, padding;
  };

  __device__ Division divide() const {
    __shared__ Cost total, longest, least, padded_share;
    if (threadIdx.x == 0) total = 0, longest = 1, least = cutting.least_share, padded_share = ~0ull;
    __syncthreads();
    for (int run = threadIdx.x; run < runs; run += THREADS) {
      atomicAdd(&total, work(run) * per_run);
      atomicMax(&longest, work(run));
      atomicMax(&least, weight(unit(0, run * per_run)));
    }
    __syncthreads();
    const int units = runs * per_run, each = ceil_div(units, line_blocks);
    const auto even_share = [&](Cost cost) { return max(least, (cost + line_blocks - 1) / line_blocks); };
    const Cost share = even_share(total + Cost(cutting.charge) * units);
    // Padding saves starts and merges, so it may cost a little more.
    const Cost limit = share + min(share / 25, 4ull * cutting.charge);
    if (each > 1) {
      if (each * (longest + cutting.charge) <= limit + cutting.charge) return {each * longest, longest};
      return {share, 0};
    }
    // Each warp tries one share.
    const Cost tried = even_share(total) + (limit - even_share(total)) * (threadIdx.x / 32) / 31;
    int blocks = 0;
    for (int run = threadIdx.x % 32; run < runs; run += 32) blocks += parts(run, tried) * per_run;
    for (int bit = 1; bit < 32; bit *= 2) blocks += __shfl_xor_sync(WHOLE_WARP, blocks, bit);
    if (blocks <= line_blocks && threadIdx.x % 32 == 0) atomicMin(&padded_share, tried);
    __syncthreads();
    return padded_share <= limit ? Division{padded_share, padded_share} : Division{share, 0};
  }

  __device__ int parts(int run, Cost part) const { return max(1ull, (work(run) + part - 1) / part); }

  // Where this thread's block starts on a line: (unit, key offset).
  __device__ int2 cut(const Division& division) const {
    const auto cost = [&](int run) {
      return division.padding ? parts(run, division.padding) * division.padding : cutting.charge + work(run);
    };
    Cost total = 0;
    for (int run = threadIdx.x; run - int(threadIdx.x) < runs; run += THREADS) {
      const Cost start = sum_before(run < runs ? cost(run) * per_run : 0, total);
      if (run < runs) starts[run] = start;
    }
    __syncthreads();
    const Cost mark = threadIdx.x * division.share, charge = division.padding ? 0 : cutting.charge;
    if (mark >= total) return {runs * per_run, 0};
    const int run = first_above(starts, runs, mark) - 1;
    const Cost into_run = mark - starts[run], into_unit = max(into_run % cost(run), charge) - charge;
    return {run * per_run + int(into_run / cost(run)),
            int(into_unit / weight(unit(0, run * per_run))) * cutting.grain};
  }

  __device__ void write_shares(const int2* cuts) const {
    if (threadIdx.x >= cutting.blocks) return;
    const int line = threadIdx.x / line_blocks, block = threadIdx.x % line_blocks;
    Share share = {};
    if (line < cutting.lines && cuts[block].x < runs * per_run) {
      const int2 from = cuts[block], to = block + 1 < line_blocks ? cuts[block + 1] : int2{runs * per_run, 0};
      share = {{unit_index(line, from.x), from.y}, {unit_index(line, to.x), to.y}, unit(line, from.x)};
    }
    reinterpret_cast<Share*>(plan.shares)[blockIdx.x * cutting.blocks + threadIdx.x] = share;
  }

  // `order` is twice each block's first unit, plus 1 if it continues that unit.
  __device__ void write_splits(const unsigned* order) const {
    const int groups = per_run * cutting.lines;
    for (int i = threadIdx.x; i < runs * groups; i += THREADS) {
      const int line = i % cutting.lines, on_line = i / cutting.lines;
      const int second = first_above(order, line_blocks, 2u * on_line);
      const int count = 1 + first_above(order, line_blocks, 2u * on_line + 1) - second;
      const Unit own = unit(line, on_line);
      int2* entry = reinterpret_cast<int2*>(plan.splits) + (first_row + own.token) * groups + i % groups;
      for (int row = 0; row < own.rows; row += plan.unit_heads.value, entry += groups)
        *entry = {(line * line_blocks + second - 1) * plan.unit_rows + row, count};
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    schedule(const int* words, int requests, int width, Plan plan, Cutting cutting,
             unsigned long long* scratch) {
  __shared__ int2 cuts[THREADS];
  __shared__ unsigned order[THREADS];
  const Lengths lengths{words, requests, width};
  const int tokens = lengths.tokens(), first_row = blockIdx.x * cutting.chunk_rows;
  if (threadIdx.x == 0) *plan.tokens = tokens;
  Scheduler scheduler{plan,
                      cutting,
                      scratch + blockIdx.x * cutting.most_runs,
                      first_row,
                      plan.heads / plan.unit_heads.value / cutting.lines,
                      cutting.blocks / cutting.lines};
  scheduler.list_units(lengths, first_row + min(tokens - first_row, cutting.chunk_rows));
  const int2 cut = cuts[threadIdx.x] = scheduler.cut(scheduler.divide());
  order[threadIdx.x] = 2u * cut.x + (cut.y > 0);
  const bool splits = __syncthreads_or(cut.y > 0);
  if (threadIdx.x == 0) plan.tokens[1 + blockIdx.x] = splits;
  scheduler.write_shares(cuts);
  scheduler.write_splits(order);
  __threadfence();  // chained kernels read the plan as soon as this one has exited
}
