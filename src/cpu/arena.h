// Cuts a workspace into buffers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tegula/math/integer.h"

namespace tegula::cpu {

/// Without memory it only counts, so the code that lays a workspace out also gives its size. Each buffer starts on a
/// cache line of its own.
class Arena {
 public:
  Arena() = default;
  explicit Arena(std::byte* memory) : start_(memory + -reinterpret_cast<uintptr_t>(memory) % line) {}

  template <class T>
  T* take(size_t count) {
    T* buffer = start_ != nullptr ? reinterpret_cast<T*>(start_ + used_) : nullptr;
    used_ += round_up(count * sizeof(T), line);
    return buffer;
  }

  /// The size of a workspace, however it is aligned, that holds all that was taken.
  [[nodiscard]] size_t bytes() const { return used_ + line; }

 private:
  static constexpr size_t line = 64;

  std::byte* start_ = nullptr;
  size_t used_ = 0;
};

}  // namespace tegula::cpu
