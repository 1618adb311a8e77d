// Brings the next block's inputs into the second-level cache a little at a time, between the steps of a product. A
// burst of prefetches would stall the core just as the loads do.
#pragma once

#include "cpu/convert.h"

namespace tegula::cpu::inline TEGULA_CPU_LEVEL {

class Prefetcher {
 public:
  void clear() { next_ = count_ = 0; }

  /// Only a hint: lines that are strided, or do not fit the queue, are dropped.
  void add(const Line& line) {
    if (count_ < capacity) queue_[count_++] = line.dense_bytes();
  }

  [[gnu::always_inline]] void step() {
    if (next_ == count_) return;
    std::span<const std::byte>& bytes = queue_[next_];
    const size_t size = std::min(bytes.size(), step_bytes);
    for (size_t offset = 0; offset < size; offset += cache_line) __builtin_prefetch(&bytes[offset], 0, 2);
    bytes = bytes.subspan(size);
    next_ += bytes.empty() ? 1 : 0;
  }

 private:
  static constexpr int capacity = 192;
  static constexpr size_t cache_line = 64;
  static constexpr size_t step_bytes = 16 * cache_line;

  std::span<const std::byte> queue_[capacity];
  int count_ = 0;
  int next_ = 0;
};

}  // namespace tegula::cpu::inline TEGULA_CPU_LEVEL
