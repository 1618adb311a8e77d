// Transposes a tensor that is too large for the caches. Memory is fast for long reads, and for writes of whole cache
// lines that bypass the caches, if both go on all the time. So a region is cut into strips that are long in the source
// and a few lines wide in the target, and strips into blocks. While one block is transposed in the first cache, the one
// before it is converted and written, and the next strip is fetched.
#pragma once

#include <algorithm>
#include <optional>

#include "layout/cpu_convert.h"
#include "layout/cpu_patch.h"

namespace tegula::layout::inline TEGULA_CPU_LEVEL {

/// Whether each run along the target's fastest axis starts a cache line.
inline bool starts_rows_on_lines(const Copy& copy) {
  int64_t bits = address_of(copy.target);
  for (const Copy::Axis& axis : copy.axes().subspan(1)) bits |= axis.to;
  return bits % line_bytes == 0;
}

/// Converts and writes a staged block a few rows at a time, and prefetches as many of the source's values.
class Traffic final : public Background {
 public:
  struct Block {
    Patch to;
    Patch staged;     ///< In the source's format.
    bool has_margin;  ///< A row is staged from the start of the target's cache line, and written from there.
    bool leaves_end;  ///< A cache line that a row ends in is left to the next strip.
  };

  explicit Traffic(const Copy& copy) : copy_(copy) {
    if (copy.from != copy.to) convert_.emplace(copy.from, copy.to);
  }

  void look_ahead(Patch source) { ahead_ = Ahead(source); }

  /// Finishes the block before.
  void start(const Block& block) {
    write(block_.to.rows - row_);
    block_ = block;
    row_ = credit_ = 0;
    const int64_t bytes = block.to.columns * block.to.column_stride;
    const bool is_aligned =
        into_line(block.to.corner) == 0 && (block.to.rows == 1 || block.to.row_stride % line_bytes == 0);
    is_whole_lines_ = bytes % line_bytes == 0 && (!convert_ || block.to.columns % group == 0) &&
                      (is_aligned || (block.has_margin && block.leaves_end));
  }

  void advance(int values) override {
    int rows = 0;
    for (credit_ += values; credit_ > 0 && row_ + rows < block_.to.rows; credit_ -= block_.to.columns) ++rows;
    write(rows);
  }

 private:
  [[gnu::always_inline]] void write(int rows) {
    if (rows == 0) return;
    const auto& [to, staged, has_margin, leaves_end] = block_;
    // Faster than the writes, because the next strip is begun before this one's last block is written.
    ahead_.advance(int64_t{rows} * to.columns * copy_.from_size * 5 / 4);
    const int first = std::exchange(row_, row_ + rows);
    if (!is_whole_lines_) {
      for (int row = first; row < first + rows; ++row) write_row(row);
      return;
    }
    const Patch target = to.part(first, 0, rows, to.columns);
    const Patch source = staged.part(first, 0, rows, to.columns);
    convert_ ? convert_->stream(target, source) : stream_lines(target, source);
  }

  // Each row moves back to the start of its cache line in the target.
  [[gnu::always_inline]] static void stream_lines(Patch to, Patch from) {
    const int64_t bytes = to.columns * to.column_stride;
    for (int row = 0; row < to.rows; ++row) {
      const int64_t early = into_line(to.at(row, 0));
      for (int64_t i = -early; i < bytes - early; i += sizeof(cpu::Words)) {
        cpu::stream(to.at(row, 0) + i, cpu::load_unaligned<cpu::Words>(from.at(row, 0) + i));
      }
    }
  }

  [[gnu::noinline]] void write_row(int row) const {
    const auto& [to, staged, has_margin, leaves_end] = block_;
    const int first = has_margin ? -static_cast<int>(into_line(to.at(row, 0))) / copy_.to_size : 0;
    const int end = to.columns - (leaves_end ? static_cast<int>(into_line(to.at(row, to.columns))) / copy_.to_size : 0);
    if (convert_) {
      (*convert_)(to.at(row, first), staged.at(row, first), end - first, false, true);
    } else {
      stream_bytes(to.at(row, first), staged.at(row, first), int64_t{end - first} * copy_.to_size);
    }
  }

  const Copy& copy_;
  std::optional<Converter> convert_;
  Ahead ahead_;
  Block block_{};
  bool is_whole_lines_ = false;
  int row_ = 0;
  int credit_ = 0;
};

/// For a target that is dense along its rows, and a source that is so down its columns.
class StreamedTransposition {
 public:
  StreamedTransposition(const Copy& copy, Shape matrix) : copy_(copy) {
    constexpr int block_bytes = 4096;  // In the target.
    constexpr int run_bytes = 1024;    // Of a strip's columns, in the source.
    constexpr int region_strips = 128;

    // Wider strips hand on a margin less often, but rows that are a power of two apart push each other out of the
    // caches.
    const bool is_aligned = starts_rows_on_lines(copy);
    const int line_columns = line_bytes / copy.to_size;
    const int64_t values = block_bytes / copy.to_size;
    const int lines = copy.to_size > 1 ? (is_aligned ? 2 : 4) : (copy.from_size == 1 ? 2 : 1);
    const auto width =
        std::max<int64_t>({int64_t{lines} * line_columns, group, values / matrix.rows / line_bytes * line_bytes});
    width_ = static_cast<int>(matrix.columns <= 4 * line_columns ? matrix.columns : std::min(width, matrix.columns));
    margin_ = is_aligned || width_ == matrix.columns ? 0 : line_columns;
    height_ = static_cast<int>(std::min(matrix.rows, round_up(ceil_div(values, width_), line_bytes / copy.from_size)));
    const int blocks = std::max(ceil_div(run_bytes / copy.from_size, height_), 32 / width_);
    region_ = {std::min<int64_t>(matrix.rows, blocks * height_),
               std::min<int64_t>(matrix.columns, region_strips * width_)};
  }

  [[nodiscard]] Shape region() const { return region_; }
  [[nodiscard]] int64_t buffer_bytes() const { return 2 * block_bytes() + region_.rows * margin_ * copy_.from_size; }

  /// Regions meet where a cache line of the target starts, which in each row is up to a margin left of their edge.
  [[gnu::noinline]] void copy(Patch to, Patch from, bool is_first, bool is_last, std::byte* buffer) const {
    const int size = copy_.from_size;
    std::byte* staging[] = {buffer, buffer + block_bytes()};
    const Patch margins = dense(buffer + 2 * block_bytes(), to.part(0, 0, to.rows, margin_), size);
    if (margin_ > 0 && !is_first) copy_patch(margins, from.part(0, -margin_, from.rows, margin_), size);

    Traffic traffic(copy_);
    for (int left = 0; left < to.columns; left += width_) {
      const int end = std::min(left + width_, to.columns);
      const bool has_margin = margin_ > 0 && (!is_first || left > 0);
      for (int top = 0; top < to.rows; top += height_, std::swap(staging[0], staging[1])) {
        const int rows = std::min(height_, to.rows - top);
        Patch target = to.part(top, left, rows, end - left);
        const Patch staged = dense(staging[0] + margin_ * size, target, size, margin_ * size);
        if (has_margin) copy_margins(staged.part(0, -margin_, rows, margin_), margins.part(top, 0, rows, margin_));
        copy_patch(staged, from.part(top, left, rows, end - left), size, &traffic);
        if (margin_ > 0 && end < to.columns) {
          copy_margins(margins.part(top, 0, rows, margin_), staged.part(0, width_ - margin_, rows, margin_));
        }
        if (target.is_one_run()) target.columns *= std::exchange(target.rows, 1);
        traffic.start({target, staged, has_margin, margin_ > 0 && (!is_last || end < to.columns)});
        // After the last strip comes the first of the next region, which lies further along the source. A narrow last
        // strip takes too little time to fetch that.
        if (top == 0 && (left == 0 || end - left > width_ / 4)) {
          const int rest = to.columns - end;
          traffic.look_ahead(rest > width_ / 4 ? from.part(0, end, from.rows, std::min(rest, width_))
                                               : from.part(from.rows, 0, from.rows, width_));
        }
      }
    }
    traffic.start({});
  }

 private:
  [[nodiscard]] int64_t block_bytes() const {
    return round_up(int64_t{height_} * (width_ + margin_) * copy_.from_size, line_bytes);
  }

  // A row of a margin is whole cache lines, or a part of one.
  static void copy_margins(Patch to, Patch from) {
    const int64_t bytes = to.columns * to.column_stride;
    for (int64_t offset = 0; offset < bytes; offset += line_bytes) {
      for (int row = 0; row < to.rows; ++row) {
        bytes >= line_bytes ? std::memcpy(to.at(row, 0) + offset, from.at(row, 0) + offset, line_bytes)
                            : std::memcpy(to.at(row, 0), from.at(row, 0), bytes);
      }
    }
  }

  const Copy& copy_;
  int width_;   ///< Of a strip.
  int margin_;  ///< Columns left of a strip that may share a cache line with it. The strip before leaves them behind.
  int height_;  ///< Of a block.
  Shape region_;
};

}  // namespace tegula::layout::inline TEGULA_CPU_LEVEL
