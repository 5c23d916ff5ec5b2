// Words in host memory through which kernels and the host signal each other. `Status` in
// dcp_cupy/_error_state.py names them, and each name arrives here as its word's index.
#pragma once

#include "common/ptx.cuh"

__device__ inline void report(int* status, int word, int value = 1) {
  store_system(status + word, unsigned(value));
}
