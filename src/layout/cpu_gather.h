// Copies whose innermost axes are too short for patches. A box spans as many axes as it needs, and tables of offsets
// say where its elements lie. Its columns are dense in the target, and its rows lie close together in the source.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <vector>

#include "layout/cpu_convert.h"
#include "layout/cpu_tasks.h"

namespace tegula::layout::inline TEGULA_CPU_LEVEL {

inline int64_t source_stride(const Copy::Axis& axis) { return std::abs(axis.from); }

inline bool is_streamed(const Copy& copy) { return is_streamed(copy.elements() * (copy.from_size + copy.to_size)); }

class Gather {
 public:
  /// A short axis that is dense in both tensors moves as one piece. Patches write longer ones past the caches.
  static int64_t piece_elements(const Copy& copy) {
    const Copy::Axis& first = copy.axis[0];
    const bool is_dense = first.from == copy.from_size && first.to == copy.to_size;
    return is_dense && first.size * copy.from_size <= (is_streamed(copy) ? line_bytes : most_piece_bytes) ? first.size
                                                                                                          : 1;
  }

  /// Whether the tables pay for themselves, and the target is dense far enough for a row of a box to do so.
  static bool suits(const Copy& copy) {
    int64_t dense = 1;
    for (const Copy::Axis& axis : copy.axes()) {
      if (axis.to == dense * copy.to_size) dense *= axis.size;
    }
    return copy.elements() >= 512 && dense >= 16 * piece_elements(copy);
  }

  explicit Gather(const Copy& copy) : copy_(copy), piece_(piece_elements(copy)) {
    std::vector<Copy::Axis> axes(copy.axes().begin() + (piece_ > 1 ? 1 : 0), copy.axes().end());
    while (!axes.empty() && axes[0].to == columns_.size() * piece_ * copy.to_size) {
      const bool suits_rows =
          axes[0].size >= least_side && axes.begin() == std::ranges::min_element(axes, {}, source_stride);
      if (columns_.size() >= (suits_rows ? least_side / 2 : least_side)) break;
      columns_.take(axes);
    }
    std::ranges::sort(axes, {}, source_stride);
    while (!axes.empty() && rows_.size() < least_side) rows_.take(axes);
    others_ = std::move(axes);

    rows_.cut(2 * least_side);
    columns_.cut(std::max(2 * least_side, most_columns / std::ssize(rows_.offsets)));
    if (copy.from != copy.to) convert_.emplace(copy.from, copy.to);
    strip_ = !convert_ && rows_.offsets.size() >= 8 && is_crowded() ? 8 : columns_.offsets.size();
  }

  void run() const {
    int64_t boxes = columns_.parts() * rows_.parts();
    for (const Copy::Axis& axis : others_) boxes *= axis.size;
    for_each_run(boxes, piece_ * std::ssize(columns_.offsets) * std::ssize(rows_.offsets),
                 [&](int64_t first, int64_t end) {
                   std::vector<std::byte> buffer(convert_ ? columns_.offsets.size() * piece_ * copy_.from_size : 0);
                   for (int64_t box = first; box < end; ++box) copy_box(box, buffer.data());
                 });
  }

 private:
  static constexpr int most_piece_bytes = 256;
  static constexpr int64_t least_side = 64;
  static constexpr int64_t most_columns = 1024;

  struct Offset {
    int64_t from;
    int64_t to;
  };

  /// Some axes, of which a box has all of the first and `extent` of the last.
  struct Side {
    std::vector<Offset> offsets{{0, 0}};
    Copy::Axis last{1, 0, 0};
    int64_t extent = 1;

    [[nodiscard]] int64_t size() const { return std::ssize(offsets) * last.size; }
    [[nodiscard]] int64_t parts() const { return ceil_div(last.size, extent); }

    void take(std::vector<Copy::Axis>& axes) {
      extend(last.size);
      last = axes[0];
      axes.erase(axes.begin());
    }

    /// Ends the side at about `most` entries.
    void cut(int64_t most) {
      extent = ceil_div(last.size, ceil_div(last.size, most / std::ssize(offsets)));
      extend(extent);
    }

    /// Takes the side's part from a box's number, and moves the corner there.
    std::span<const Offset> take_part(int64_t& box, Offset& corner) const {
      const int64_t first = take_index(box, parts()) * extent;
      corner = {corner.from + first * last.from, corner.to + first * last.to};
      return std::span(offsets).first(offsets.size() / extent * std::min(extent, last.size - first));
    }

   private:
    void extend(int64_t times) {
      const size_t inner = offsets.size();
      offsets.resize(inner * times);
      for (size_t i = inner; i < offsets.size(); ++i) {
        offsets[i] = {offsets[i - inner].from + last.from, offsets[i - inner].to + last.to};
      }
    }
  };

  // A piece of `Size` bytes or more is moved as its first and its last `Size`.
  template <size_t Size, bool IsExact>
  [[gnu::noinline]] static void gather(std::byte* target, const std::byte* source, std::span<const Offset> columns,
                                       size_t bytes) {
#pragma GCC unroll 4
    for (const Offset& column : columns) {
      const std::byte* piece = source + column.from;
      std::memcpy(target, piece, Size);
      if constexpr (!IsExact) std::memcpy(target + bytes - Size, piece + bytes - Size, Size);
      target += IsExact ? Size : bytes;
    }
  }

  template <size_t Size = most_piece_bytes>
  static auto gather_for(size_t bytes) {
    if constexpr (Size > 1) {
      if (bytes < Size) return gather_for<Size / 2>(bytes);
    }
    return bytes == Size ? gather<Size, true> : gather<Size, false>;
  }

  void copy_box(int64_t box, std::byte* buffer) const {
    Offset corner{};
    const std::span<const Offset> columns = columns_.take_part(box, corner);
    const std::span<const Offset> rows = rows_.take_part(box, corner);
    for (const Copy::Axis& axis : others_) {
      const int64_t position = take_index(box, axis.size);
      corner = {corner.from + position * axis.from, corner.to + position * axis.to};
    }
    const size_t bytes = piece_ * copy_.from_size;
    const auto gather_row = gather_for(bytes);
    for (size_t first = 0; first < columns.size(); first += strip_) {
      const std::span<const Offset> strip = columns.subspan(first, std::min(strip_, columns.size() - first));
      for (const Offset& row : rows) {
        std::byte* target = copy_.target + corner.to + row.to + strip[0].to;
        gather_row(convert_ ? buffer : target, copy_.source.origin + corner.from + row.from, strip, bytes);
        if (convert_) (*convert_)(target, buffer, std::ssize(strip) * piece_, false, false);
      }
    }
  }

  // Whether a row reads more lines of one set than the first cache keeps, as strides of a power of two do.
  [[nodiscard]] bool is_crowded() const {
    constexpr int sets = 64;
    constexpr int ways = 12;
    std::vector<uint64_t> lines;
    lines.reserve(columns_.offsets.size());
    for (const Offset& column : columns_.offsets) lines.push_back(static_cast<uint64_t>(column.from) / line_bytes);
    std::ranges::sort(lines);
    int counts[sets] = {};
    return std::any_of(lines.begin(), std::unique(lines.begin(), lines.end()),
                       [&](uint64_t line) { return ++counts[line % sets] > ways; });
  }

  const Copy& copy_;
  int64_t piece_;
  Side columns_;
  Side rows_;
  std::vector<Copy::Axis> others_;
  size_t strip_;  ///< Columns that all rows go through before the next.
  std::optional<Converter> convert_;
};

}  // namespace tegula::layout::inline TEGULA_CPU_LEVEL
