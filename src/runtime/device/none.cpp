// Devices of a build without GPU kernels.
#include "runtime/check.h"
#include "runtime/device.h"

namespace tegula {

DeviceInfo query_device(Device device) {
  if (device.kind == DeviceKind::gpu) {
    refuse("tegula", "this build takes CPU tensors only, found one on ", device,
           "; reinstall with nvcc on PATH, or with ROCm");
  }
  return {};
}

std::string_view gpu_build() { return ""; }

bool uses_hip() { return false; }

bool is_capturing(void* /*stream*/) { return false; }

int DeviceScope::exchange_current(Device /*device*/) { return -1; }

void DeviceScope::restore_current(int /*index*/) noexcept {}

}  // namespace tegula
