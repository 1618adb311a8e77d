#include "runtime/device.h"

#include <algorithm>
#include <atomic>

namespace tegula {
namespace {

std::atomic<int> forced_shared_bytes = 0;

}  // namespace

DeviceInfo device_info(Device device) {
  DeviceInfo info = query_device(device);
  if (const int most = forced_shared_bytes.load(std::memory_order_relaxed); most > 0) {
    info.capability = std::min(info.capability, 80);
    info.shared_bytes = std::min(info.shared_bytes, most);
  }
  return info;
}

void force_portable(int shared_bytes) { forced_shared_bytes = shared_bytes; }

}  // namespace tegula
