#pragma once

#include <string_view>
#include <vector>

#include "tegula/tensor.h"

namespace tegula {

struct BuildInfo {
  std::string_view version;
  std::string_view compiler;
  std::string_view gpu;  ///< The GPU toolkit and architectures; empty in a CPU-only build.
};

struct KernelInfo {
  std::string_view operation;
  std::string_view name;
  DeviceKind device;
};

BuildInfo build_info();

/// Every kernel in this build. Those of one operation are in order of preference.
std::vector<KernelInfo> kernels();

}  // namespace tegula
