// Devices of a build with CUDA. Nothing here runs until a GPU tensor arrives, so the library loads without a driver.
#include <algorithm>
#include <map>
#include <string>

#include "tegula/tile/arch/cuda/status.h"

#include "runtime/device.h"

namespace tegula {
namespace {

using tile::arch::check_status;

constexpr int capabilities[] = {TEGULA_CAPABILITIES};  // In rising order.

// Machine code also runs on later GPUs of its own major version, and the PTX of the last one on all later GPUs.
void require_code_for(Device device, int capability) {
  const auto serves = [&](int built) {
    return built <= capability && (built / 10 == capability / 10 || built == *std::rbegin(capabilities));
  };
  if (std::ranges::any_of(capabilities, serves)) return;
  const std::string found = "GPU " + std::to_string(device.index) + " is an sm_" + std::to_string(capability);
  if (capability < 80) throw DeviceError("tegula needs an NVIDIA GPU of sm_80 (Ampere) or later, and " + found);
  throw DeviceError(
      found + ", and tegula was built with " + std::string(gpu_build()) +
      "; build for it with `pip install . -C cmake.define.TEGULA_ARCHITECTURES=" + std::to_string(capability) + "`");
}

}  // namespace

DeviceInfo query_device(Device device) {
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
  require_code_for(device, info.capability);
  return known[device.index] = info;
}

std::string_view gpu_build() {
  static const std::string description = [] {
    std::string text = "CUDA " TEGULA_TOOLKIT " for ";
    for (const int capability : capabilities) text += "sm_" + std::to_string(capability) + ", ";
    return text + "and PTX for later GPUs";
  }();
  return description;
}

bool uses_hip() { return false; }

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status{};
  check_status(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "querying the stream");
  return status != cudaStreamCaptureStatusNone;
}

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
