// Brings the next block's inputs into the cache, one request at each step of a product. A burst of prefetches would
// stall the core just as the loads do.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "tegula/math/integer.h"

#include "cpu/convert.h"

namespace tegula::cpu::inline TEGULA_CPU_LEVEL {

/// Only hints: what does not fit the queue is dropped.
class Prefetcher {
 public:
  /// The addresses for some steps.
  struct Sweep {
    uintptr_t address;
    ptrdiff_t stride;

    [[gnu::always_inline]] void step() {
      prefetch(address);
      address += stride;
    }
  };

  void clear() { next_ = count_ = 0; }

  [[gnu::always_inline]] void add(std::span<const std::byte> bytes) {
    const auto begin = reinterpret_cast<uintptr_t>(bytes.data());
    const auto size = static_cast<ptrdiff_t>(bytes.size());
    if (count_ > 0 && end_ == begin) {
      queue_[count_ - 1].left += size;
      queue_[count_ - 1].sweep.stride = range_stride;
    } else if (count_ < capacity && size > 0) {
      // Where longer steps save a second sweep, it takes them.
      const bool just_fits = size > lanes * range_stride && size <= lanes * longest_stride;
      queue_[count_++] = {{begin, just_fits ? longest_stride : range_stride}, size};
    }
    end_ = begin + size;
  }

  /// Sweeps down the lines, once for each cache line of their width.
  void add(const Lines& lines) {
    const std::span<const std::byte> first = lines.first.dense_bytes();
    const auto begin = reinterpret_cast<uintptr_t>(first.data());
    if (first.empty() || lines.stride_bytes <= 0) return;
    for (uintptr_t at = begin / cache_line * cache_line; at < begin + first.size() && count_ < capacity;
         at += cache_line) {
      queue_[count_++] = {{std::max(at, begin), lines.stride_bytes}, lines.count * lines.stride_bytes};
    }
    end_ = 0;
  }

  /// A prefetch that must look its page up stalls a core. Several such at once share the wait.
  void touch_pages() const {
    for (int i = next_; i < count_; ++i) {
      const auto [sweep, left] = queue_[i];
      for (uintptr_t at = sweep.address; at < sweep.address + left; at = (at / page + 1) * page) prefetch(at);
    }
  }

  [[gnu::always_inline]] Sweep next(int steps) {
    if (next_ == count_) return {reinterpret_cast<uintptr_t>(this), 0};
    Entry& entry = queue_[next_];
    const Sweep sweep = entry.sweep;
    entry.sweep.address += steps * sweep.stride;
    entry.left -= steps * sweep.stride;
    next_ += entry.left <= 0 ? 1 : 0;
    return sweep;
  }

 private:
  static constexpr int capacity = 256;
  static constexpr ptrdiff_t range_stride = 48;  // Slow enough that requests to memory do not queue up.
  static constexpr ptrdiff_t longest_stride = cache_line;
  static constexpr size_t page = 4096;

  struct Entry {
    Sweep sweep;
    ptrdiff_t left;  ///< Bytes.
  };

  int count_ = 0;
  int next_ = 0;
  uintptr_t end_ = 0;  ///< Of the last entry, if that is a plain range.
  Entry queue_[capacity];
};

}  // namespace tegula::cpu::inline TEGULA_CPU_LEVEL
