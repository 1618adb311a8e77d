// Devices of a build with CUDA. Nothing here runs until a GPU tensor arrives, so the library loads without a driver.
#include <map>

#include "tegula/tile/arch/cuda/status.h"

#include "runtime/device.h"

namespace tegula {

using tile::arch::check_status;

DeviceInfo device_info(Device device) {
  if (device.kind == DeviceKind::cpu) return {};
  thread_local std::map<int, DeviceInfo> known;
  if (const auto found = known.find(device.index); found != known.end()) return found->second;

  const auto query = [&](cudaDeviceAttr attribute) {
    int value = 0;
    check_status(cudaDeviceGetAttribute(&value, attribute, device.index), "querying the device");
    return value;
  };
  const DeviceInfo info{
      .kind = DeviceKind::gpu,
      .capability = 10 * query(cudaDevAttrComputeCapabilityMajor) + query(cudaDevAttrComputeCapabilityMinor),
      .multiprocessors = query(cudaDevAttrMultiProcessorCount),
      .shared_bytes = query(cudaDevAttrMaxSharedMemoryPerBlockOptin),
  };
  return known[device.index] = info;
}

std::string_view gpu_build() { return TEGULA_GPU_BUILD; }

int DeviceScope::exchange_current(Device device) {
  if (device.kind == DeviceKind::cpu) return -1;
  int current = 0;
  check_status(cudaGetDevice(&current), "reading the current device");
  // Set even when equal: this binds the device's context to a thread that has made no CUDA call yet.
  check_status(cudaSetDevice(device.index), "selecting the device");
  return current == device.index ? -1 : current;
}

void DeviceScope::restore_current(int index) noexcept {
  if (index >= 0) cudaSetDevice(index);
}

}  // namespace tegula
