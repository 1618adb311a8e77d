// What kernels need to know of a device. A build links one of the sources in runtime/device/.
#pragma once

#include <string_view>

#include "tegula/tensor.h"

namespace tegula {

struct DeviceInfo {
  DeviceKind kind = DeviceKind::cpu;  ///< The kind of kernel that runs on it.
  int capability = 0;                 ///< NVIDIA's compute capability: 90 on Hopper, and 0 on AMD.
  int multiprocessors = 0;
  int shared_bytes = 0;  ///< The most that one block may have.
};

DeviceInfo device_info(Device device);

/// What the device itself says. A GPU that the build has no code for is refused.
DeviceInfo query_device(Device device);

/// For tests and benchmarks: from now on no GPU counts as a Hopper, or has more than `shared_bytes` for a block. With
/// 0, each is itself again.
void force_portable(int shared_bytes);

/// Whether a stream of the current device is being recorded into a graph.
bool is_capturing(void* stream);

/// Whether this build's GPUs are AMD's.
bool uses_hip();

/// The GPU toolkit and architectures of this build; empty if it has no GPU kernels.
std::string_view gpu_build();

/// Makes a device the calling thread's current one, until the end of the scope.
class DeviceScope {
 public:
  explicit DeviceScope(Device device) : previous_(exchange_current(device)) {}
  ~DeviceScope() { restore_current(previous_); }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  // A negative index means that there is nothing to restore.
  static int exchange_current(Device device);
  static void restore_current(int index) noexcept;

  int previous_;
};

}  // namespace tegula
