// Devices of the tests' build, in which CPU tensors lie on an emulated GPU.
#include "tegula/tile/arch/host/emulator.h"

#include "runtime/check.h"
#include "runtime/device.h"

namespace tegula {

DeviceInfo query_device(Device device) {
  if (device.kind == DeviceKind::gpu) refuse("tegula", "the host target takes CPU tensors, found one on ", device);
  return {.kind = DeviceKind::gpu,
          .capability = TEGULA_CDNA ? 0 : 90,
          .multiprocessors = tile::host::emulator.multiprocessors,
          .shared_bytes = tile::host::emulator.shared_bytes};
}

std::string_view gpu_build() { return "the host target"; }

bool uses_hip() { return false; }

bool is_capturing(void* /*stream*/) { return false; }

int DeviceScope::exchange_current(Device /*device*/) { return -1; }

void DeviceScope::restore_current(int /*index*/) noexcept {}

}  // namespace tegula
