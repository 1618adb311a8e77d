// Devices of the tests' build, in which CPU tensors lie on an emulated Hopper.
#include "tegula/tile/arch/host/emulator.h"

#include "runtime/check.h"
#include "runtime/device.h"

namespace tegula {

DeviceInfo device_info(Device device) {
  if (device.kind == DeviceKind::gpu) refuse("tegula", "the host target takes CPU tensors, found one on ", device);
  return {.kind = DeviceKind::gpu,
          .capability = 90,
          .multiprocessors = tile::host::emulator.multiprocessors,
          .shared_bytes = tile::host::Emulator::shared_bytes};
}

std::string_view gpu_build() { return "the host target"; }

int DeviceScope::exchange_current(Device /*device*/) { return -1; }

void DeviceScope::restore_current(int /*index*/) noexcept {}

}  // namespace tegula
