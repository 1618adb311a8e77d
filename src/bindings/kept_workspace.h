// A workspace that outlives its call. Allocating one anew costs a tenth of a decode's time on the host.
#pragma once

#include <cstddef>
#include <span>

#include "bindings/call.h"
#include "runtime/device.h"

namespace tegula::bindings {

/// Each thread keeps one, for its latest stream, whose order keeps the calls apart. It comes from the framework's
/// allocator, and goes back there when another takes its place.
class KeptWorkspace {
 public:
  /// Empty if this call needs a workspace of its own: a graph must own its memory, and a large one is not worth
  /// keeping.
  static std::span<std::byte> take(Device device, void* stream, size_t bytes) {
    if (device.kind != DeviceKind::gpu || bytes > most_bytes) return {};
    if (stream != nullptr) {
      const DeviceScope scope(device);
      if (is_capturing(stream)) return {};
    }
    thread_local KeptWorkspace kept;
    if (device != kept.device_ || stream != kept.stream_ || bytes > kept.bytes_) {
      kept = {};
      kept.memory_ = allocate_bytes(device, bytes);
      kept.device_ = device;
      kept.stream_ = stream;
      kept.bytes_ = bytes;
    }
    return {static_cast<std::byte*>(kept.memory_.data_ptr()), bytes};
  }

 private:
  static constexpr size_t most_bytes = 16 << 20;

  ffi::Tensor memory_;
  Device device_;
  void* stream_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace tegula::bindings
