#pragma once

#include <string>

#include <hip/hip_runtime_api.h>

#include "tegula/error.h"

namespace tegula::tile::arch {

inline void check_status(hipError_t status, const char* action) {
  if (status == hipSuccess) return;
  static_cast<void>(hipGetLastError());  // Cleared, so that the next call is not blamed for it.
  throw DeviceError(std::string("HIP failed while ") + action + ": " + hipGetErrorString(status));
}

}  // namespace tegula::tile::arch
