// Words in host memory through which kernels and the host signal each other. See dcp_cupy/_watch.py.
#pragma once

#include "common/ptx.cuh"

enum StatusWord {
  SILENT_RANK = 0,   // from a kernel: 1 + a rank that it gave up waiting for
  GIVE_UP = 1,       // from the host: stop waiting for peers
  TOO_FEW_ROWS = 2,  // from a kernel: the plan has more tokens than this launch has rows
  PAGE_OUTSIDE = 3,  // from a kernel: the plan names a page that the cache does not have
  BAD_INDEX = 4,     // from a kernel: an index is below -1
  BAD_LENGTH = 5,    // from a kernel: a length is negative, or more than there is
  BAD_REJECTED = 6,  // from a kernel: the same for a count of rejected tokens
};

__device__ inline void report(int* status, StatusWord word, int value = 1) {
  store_system(status + word, unsigned(value));
}
