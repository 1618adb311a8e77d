#pragma once

#include <string>

#include <cuda_runtime_api.h>

#include "tegula/error.h"

namespace tegula::tile::arch {

inline void check_status(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Cleared, so that the next call is not blamed for it.
  throw DeviceError(std::string("CUDA failed while ") + action + ": " + cudaGetErrorString(status));
}

}  // namespace tegula::tile::arch
