// Transposes a tensor that is too large for the caches. Memory is fast for long reads, and for writes of whole cache
// lines that bypass the caches, if both go on all the time. So a region is cut into strips that are long in the source
// and a few lines wide in the target, and strips into blocks. While one block is transposed in the first cache, the one
// before it is written and the next strip is fetched.
#pragma once

#include <algorithm>

#include "layout/cpu_convert.h"
#include "layout/cpu_patch.h"

namespace tegula::layout::inline TEGULA_CPU_LEVEL {

/// Whether each run along the target's fastest axis starts a cache line.
inline bool starts_rows_on_lines(const Copy& copy) {
  int64_t bits = address_of(copy.target);
  for (const Copy::Axis& axis : copy.axes().subspan(1)) bits |= axis.to;
  return bits % line_bytes == 0;
}

/// Prefetches a patch that is dense down its columns, in the order in which it lies.
class Ahead {
 public:
  Ahead() = default;
  explicit Ahead(Patch patch)
      : start_(address_of(patch.corner)), stride_(patch.column_stride), run_(patch.rows * patch.row_stride) {
    if (run_ == stride_) run_ *= patch.columns;
  }

  [[gnu::always_inline]] void advance(int64_t bytes) {
    for (wanted_ += bytes; offset_ < wanted_;) {
      cpu::prefetch(start_ + offset_);
      offset_ += line_bytes;
      if (offset_ >= run_) {
        cpu::prefetch(start_ + run_ - 1);
        wanted_ -= run_;
        offset_ = 0;
        start_ += stride_;
      }
    }
  }

 private:
  int64_t start_ = 0;
  int64_t stride_ = 0;
  int64_t run_ = line_bytes;
  int64_t offset_ = 0;
  int64_t wanted_ = 0;
};

/// Writes a staged block a few rows at a time, and prefetches as many of the source's values.
class Traffic final : public Background {
 public:
  struct Block {
    Patch to;
    Patch staged;     ///< In the target's format. If it has more columns, they lie left of `to`.
    bool leaves_end;  ///< A cache line that a row ends in is left to the next strip.
  };

  explicit Traffic(const Copy& copy) : from_size_(copy.from_size), passes_(copy.from == copy.to ? 1 : 2) {}

  void look_ahead(Patch source) { ahead_ = Ahead(source); }

  /// Finishes the block before.
  void start(const Block& block) {
    advance(INT_MAX / 2);
    block_ = block;
    row_ = credit_ = 0;
  }

  void advance(int values) override {
    const auto [to, staged, leaves_end] = block_;
    const int64_t bytes = to.columns * to.column_stride;
    const int margin = staged.columns - to.columns;
    const int cost = passes_ * staged.columns;
    const int fetched = to.columns * from_size_;
    Ahead ahead = ahead_;
    int row = row_;
    int credit = credit_ + values;
    for (; credit > 0 && row < to.rows; credit -= cost, ++row) {
      std::byte* place = to.at(row, 0);
      const int64_t early = margin > 0 ? into_line(place) : 0;
      const int64_t late = leaves_end ? into_line(place + bytes) : 0;
      ahead.advance(fetched);
      stream_bytes(place - early, staged.at(row, margin) - early, bytes + early - late);
    }
    ahead_ = ahead;
    row_ = row;
    credit_ = credit;
  }

 private:
  int from_size_;
  int passes_;  ///< Over a value, before it is staged.
  Ahead ahead_;
  Block block_{};
  int row_ = 0;
  int credit_ = 0;
};

/// For a target that is dense along its rows, and a source that is so down its columns.
class StreamedTransposition {
 public:
  StreamedTransposition(const Copy& copy, Shape matrix) : copy_(copy) {
    constexpr int block_bytes = 4096;  // In the target.
    constexpr int run_bytes = 1024;    // Of a strip's columns, in the source.
    constexpr int region_strips = 64;

    // Wider strips read a margin less often, but rows that are a power of two apart push each other out of the caches.
    const bool is_aligned = starts_rows_on_lines(copy);
    const int line_columns = line_bytes / copy.to_size;
    const int64_t values = block_bytes / copy.to_size;
    const int64_t width =
        std::max<int64_t>((is_aligned ? 2 : 4) * line_columns, values / matrix.rows / line_bytes * line_bytes);
    width_ = static_cast<int>(matrix.columns <= 4 * line_columns ? matrix.columns : std::min(width, matrix.columns));
    margin_ = is_aligned || width_ == matrix.columns ? 0 : line_columns;
    height_ = static_cast<int>(std::min(matrix.rows, round_up(ceil_div(values, width_), line_bytes / copy.from_size)));
    const int blocks = std::max(ceil_div(run_bytes / copy.from_size, height_), 32 / width_);
    region_ = {std::min<int64_t>(matrix.rows, blocks * height_),
               std::min<int64_t>(matrix.columns, region_strips * width_)};
  }

  [[nodiscard]] Shape region() const { return region_; }
  [[nodiscard]] int64_t buffer_bytes() const { return 2 * block_bytes(copy_.to_size) + block_bytes(copy_.from_size); }

  /// Regions meet where a cache line of the target starts, which in each row is up to a margin left of their edge.
  [[gnu::noinline]] void copy(Patch to, Patch from, bool is_first, bool is_last, std::byte* buffer) const {
    std::byte* staging[] = {buffer, buffer + block_bytes(copy_.to_size)};
    std::byte* unconverted = buffer + 2 * block_bytes(copy_.to_size);
    Traffic traffic(copy_);
    for (int left = 0; left < to.columns; left += width_) {
      const int end = std::min(left + width_, to.columns);
      const int margin = is_first && left == 0 ? 0 : margin_;
      for (int top = 0; top < to.rows; top += height_, std::swap(staging[0], staging[1])) {
        const int rows = std::min(height_, to.rows - top);
        Patch staged =
            stage(from.part(top, left - margin, rows, end - left + margin), staging[0], unconverted, traffic);
        Patch target = to.part(top, left, rows, end - left);
        if (target.is_one_run()) staged.columns = target.columns *= std::exchange(target.rows, 1);
        traffic.start({target, staged, margin_ > 0 && (!is_last || end < to.columns)});
        // After the last strip comes the first of the next region, which lies further along the source.
        if (top == 0)
          traffic.look_ahead(end < to.columns ? from.part(0, end, from.rows, width_)
                                              : from.part(from.rows, 0, from.rows, width_));
      }
    }
    traffic.start({});
  }

 private:
  [[nodiscard]] int64_t block_bytes(int size) const {
    return round_up(int64_t{height_} * (width_ + margin_) * size, line_bytes);
  }

  // Gives a block in the target's order and format.
  Patch stage(Patch from, std::byte* staging, std::byte* unconverted, Traffic& traffic) const {
    const bool converts = copy_.from != copy_.to;
    copy_patch(dense(converts ? unconverted : staging, from, copy_.from_size), from, copy_.from_size, &traffic);
    for (int done = 0, count = from.rows * from.columns; converts && done < count; done += conversion_step) {
      convert_run(copy_, staging + done * copy_.to_size, unconverted + done * copy_.from_size,
                  std::min(count - done, conversion_step), false, false);
      traffic.advance(conversion_step);
    }
    return dense(staging, from, copy_.to_size);
  }

  const Copy& copy_;
  int width_;   ///< Of a strip.
  int margin_;  ///< Columns left of a strip that may share a cache line with it.
  int height_;  ///< Of a block.
  Shape region_;
};

}  // namespace tegula::layout::inline TEGULA_CPU_LEVEL
