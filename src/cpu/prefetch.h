// Brings the next block's inputs into the second-level cache a little at a time, between the steps of a product. A
// burst of prefetches would stall the core just as the loads do.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/convert.h"

namespace tegula::cpu::inline TEGULA_CPU_LEVEL {

constexpr size_t cache_line = 64;

class Prefetcher {
 public:
  void clear() { next_ = count_ = 0; }

  /// Only a hint: what does not fit the queue is dropped.
  [[gnu::always_inline]] void add(std::span<const std::byte> bytes) {
    const auto begin = reinterpret_cast<uintptr_t>(bytes.data());
    if (count_ > next_ && queue_[count_ - 1].end == begin) {
      queue_[count_ - 1].end += bytes.size();
    } else if (count_ < capacity && !bytes.empty()) {
      queue_[count_++] = {begin / cache_line * cache_line, begin + bytes.size()};
    }
  }

  void add(const Lines& lines) {
    for (int index = 0; index < lines.count; ++index) add(lines[index].dense_bytes());
  }

  [[gnu::always_inline]] void step() {
    if (next_ == count_) return;
    Range& range = queue_[next_];
    const uintptr_t end = std::min(range.end, range.begin + step_lines * cache_line);
    uintptr_t address = range.begin;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the start of a line may lie outside the tensor.
    for (; address < end; address += cache_line) __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    range.begin = address;
    next_ += address >= range.end ? 1 : 0;
  }

 private:
  static constexpr int capacity = 256;
  static constexpr size_t step_lines = 10;

  struct Range {
    uintptr_t begin;
    uintptr_t end;
  };

  Range queue_[capacity];
  int count_ = 0;
  int next_ = 0;
};

}  // namespace tegula::cpu::inline TEGULA_CPU_LEVEL
