// An indexer's scores without tensor cores: for float32, and for GPUs before sm_80. A thread takes a key.
//
// Defines: DIM, FORMAT, HELD_HEADS, THREADS.
#include "select/index_keys.cuh"
#include "select/index_queries.cuh"

__device__ float score_of(const IndexQueries& q, int row, const IndexKey& key) {
  float sum = 0;
  for (int head = 0; head < q.heads; ++head) {
    float dot = 0, query[16], x[8];
    for (int column = 0; column < DIM; column += 16) {
      load_blocks<1>(q, row, head, column, query);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (i % 8 == 0) key.load(column + i, x);
        dot = fmaf(query[i], x[i % 8], dot);
      }
    }
    sum = fmaf(q.weights(row, head), relu(dot * key.scale()), sum);
  }
  return sum;
}

// It takes the arguments of the other scorers, and needs neither `packed` nor `aligned`.
extern "C" __global__ void __launch_bounds__(THREADS)
    score(IndexQueries q, const unsigned char* packed, Rows rows, Cache cache, int aligned, Plan plan,
          View<float, 2> scores) {
  pdl_wait_and_launch_dependents();
  for_each_split(plan, rows, [&](const KvSplit& split, bool) {
    const PagedRows paged{plan, cache, split};
    for (int key = split.begin + threadIdx.x; key < split.end; key += THREADS)
      for (int row = split.token; row < split.token + split.rows; ++row)
        scores(row, key) = score_of(q, row, key_at(paged, paged.find(key)));
  });
}
