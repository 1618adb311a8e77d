// What kernels need to know of a device. A build links one of the three sources in runtime/device/.
#pragma once

#include <string_view>

#include "tegula/tensor.h"

namespace tegula {

struct DeviceInfo {
  DeviceKind kind = DeviceKind::cpu;  ///< The kind of kernel that runs on it.
  int capability = 0;                 ///< 90 on Hopper.
  int multiprocessors = 0;
  int shared_bytes = 0;  ///< The most that one block may have.
};

DeviceInfo device_info(Device device);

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
