// Results over part of a row's keys, as a decode kernel leaves them for the kernel that combines them.
#pragma once

#include <cstddef>

#include "mla/problem.h"

namespace tegula::mla {

/// A row of q and out.
struct Place {
  int request;
  int query;  ///< On the query axis.
  int head;
};

/// A part lives in a slot: a header, and a row of float16 values that were scaled to fill that format's range.
/// Row r of the launch has slot r as its home, whose values lie in the row of `out` itself. When prefixes are shared,
/// it has a second home for its prefix, `rows` further on. Other slots belong to blocks, or to chunks of keys.
struct Partials {
  /// The largest magnitude among a slot's stored values.
  static constexpr float peak = 1024;

  /// No chain is longer.
  static constexpr int max_chain = 1 << 12;

  struct alignas(16) Header {
    Softmax softmax;
    float scales[2];  ///< From stored values to weighted sums, for each half of the columns.
  };

  /// The parts that follow a home lie at even steps. The piece that ends a row's keys writes `last`.
  struct alignas(16) Chain {
    int second;
    int step;        ///< 0: the row was finished, and needs no combining.
    int has_prefix;  ///< Whether the row's second home starts a chain too.
    int last;
  };

  int first_row = 0;  ///< Rows count as token * heads + head.
  int rows = 0;
  int homes = 0;
  int slots = 0;
  int width = 0;
  Chain* chains = nullptr;  ///< For each home.
  Header* headers = nullptr;
  float* tops = nullptr;  ///< Each part's largest score, if the call asks for those.
  f16* later_values = nullptr;

  /// For slots from `rows` on.
  [[nodiscard]] TEGULA_HOST_DEVICE f16* values(int slot) const { return later_values + int64_t{slot - rows} * width; }

  void place(std::byte* memory, bool with_tops) {
    chains = reinterpret_cast<Chain*>(memory);
    headers = reinterpret_cast<Header*>(chains + homes);
    auto* after_headers = reinterpret_cast<float*>(headers + slots);
    tops = with_tops ? after_headers : nullptr;
    auto* end = reinterpret_cast<std::byte*>(after_headers + slots);
    later_values = reinterpret_cast<f16*>(end + -reinterpret_cast<uintptr_t>(end) % line);
  }

  [[nodiscard]] size_t bytes() const {
    return homes * sizeof(Chain) + slots * (sizeof(Header) + sizeof(float)) + line +
           size_t{sizeof(f16)} * (slots - rows) * width;
  }

 private:
  static constexpr size_t line = 128;  ///< Values start on a cache line.
};

}  // namespace tegula::mla
