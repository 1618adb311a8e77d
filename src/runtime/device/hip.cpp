// Devices of a build with HIP. Nothing here runs until a GPU tensor arrives, so the library loads without a GPU.
#include <map>
#include <string>

#include "tegula/tile/arch/hip/status.h"

#include "runtime/device.h"

namespace tegula {
namespace {

using tile::arch::check_status;

// `target` has features after the chip's name, as in gfx90a:sramecc+:xnack-.
void require_code_for(Device device, const std::string& target) {
  const std::string chip = target.substr(0, target.find(':'));
  const auto is_among = [&](const std::string& list) {
    return ("," + list + ",").find("," + chip + ",") != std::string::npos;
  };
  if (is_among(TEGULA_CHIPS)) return;
  const std::string found = "GPU " + std::to_string(device.index) + " is a " + chip;
  if (!is_among("gfx90a,gfx942,gfx950")) {
    throw DeviceError("tegula needs an AMD GPU of gfx90a, gfx942 or gfx950 (Instinct MI200 to MI350), and " + found);
  }
  throw DeviceError(found + ", and tegula was built with " + std::string(gpu_build()) +
                    "; build for it with `pip install . -C cmake.define.TEGULA_ARCHITECTURES=" + chip + "`");
}

}  // namespace

DeviceInfo query_device(Device device) {
  if (device.kind == DeviceKind::cpu) return {};
  thread_local std::map<int, DeviceInfo> known;
  if (const auto found = known.find(device.index); found != known.end()) return found->second;

  hipDeviceProp_t properties{};
  check_status(hipGetDeviceProperties(&properties, device.index), "querying the device");
  require_code_for(device, properties.gcnArchName);
  return known[device.index] = {.kind = DeviceKind::gpu,
                                .multiprocessors = properties.multiProcessorCount,
                                .shared_bytes = static_cast<int>(properties.sharedMemPerBlock)};
}

std::string_view gpu_build() { return "HIP for " TEGULA_CHIPS; }

bool uses_hip() { return true; }

bool is_capturing(void* stream) {
  hipStreamCaptureStatus status{};
  check_status(hipStreamIsCapturing(static_cast<hipStream_t>(stream), &status), "querying the stream");
  return status != hipStreamCaptureStatusNone;
}

int DeviceScope::exchange_current(Device device) {
  if (device.kind == DeviceKind::cpu) return -1;
  int current = 0;
  check_status(hipGetDevice(&current), "reading the current device");
  if (current == device.index) return -1;
  check_status(hipSetDevice(device.index), "selecting the device");
  return current;
}

void DeviceScope::restore_current(int index) noexcept {
  if (index >= 0) static_cast<void>(hipSetDevice(index));
}

}  // namespace tegula
