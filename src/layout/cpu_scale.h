// Quantizes and dequantizes in registers, for patches whose rows are dense, and whose blocks are whole vectors.
#pragma once

#include <algorithm>
#include <bit>
#include <limits>

#include "cpu/scaling.h"
#include "layout/cpu_convert.h"
#include "layout/cpu_patch.h"

namespace tegula::layout::inline TEGULA_CPU_LEVEL {

inline bool has_vector_blocks(const Scaled& problem) {
  const int64_t block = problem.columns.block;
  return problem.columns.size % group == 0 && (block % group == 0 || (block % cpu::lanes == 0 && group % block == 0));
}

/// How a patch lies in a row-major table of blocks. It starts at a block's left edge, or is within one block's width.
struct Grid {
  int block_columns;  ///< At most the patch's.
  int across;         ///< Blocks in a row of the table.
  int64_t block_rows;
  int64_t top;  ///< Rows of values above the patch.

  /// Calls `visit(row, first)` for each row of the patch, with the index of its first block.
  template <class Visit>
  [[gnu::always_inline]] void for_each_row(int rows, Visit visit) const {
    int64_t first = top / block_rows * across;
    for (int64_t row = 0, next = block_rows - top % block_rows; row < rows; ++row) {
      if (row == next) {
        first += across;
        next += block_rows;
      }
      visit(static_cast<int>(row), first);
    }
  }
};

/// The bits of some values' largest magnitude are the greatest element of this. A 16-bit value is at the top of it.
template <class Value>
[[gnu::always_inline]] inline cpu::Integers magnitudes(const std::byte* source, int count) {
  using Bits = std::conditional_t<sizeof(Value) == 4, int32_t, int16_t>;
  constexpr int each = sizeof(cpu::Integers) / sizeof(Value);
  using Vector = cpu::Vector<Bits, each>;
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Vector largest{};
  const auto at = [&](int i) {
    return cpu::load_unaligned<Vector>(source + i * sizeof(Vector)) & std::numeric_limits<Bits>::max();
  };
  for (; count >= 4 * each; count -= 4 * each, source += 4 * sizeof(Vector)) {
    largest = larger(largest, larger(larger(at(0), at(1)), larger(at(2), at(3))));
  }
#pragma GCC unroll 1
  for (; count >= each; count -= each, source += sizeof(Vector)) largest = larger(largest, at(0));
  auto words = std::bit_cast<cpu::Words>(largest);
  if constexpr (sizeof(Value) == 2) {
    if (count > 0) words = larger(words, cpu::zero_extend(cpu::load_unaligned<cpu::Halves>(source) & 0x7fff) << 16);
    words = larger(words & 0xffff0000U, words << 16);
  }
  return std::bit_cast<cpu::Integers>(words);
}

/// In a patch, or in a region of whole blocks.
constexpr int most_blocks = patch_bytes / 2 / cpu::lanes;

/// Raises a table of the bits of largest magnitudes.
template <class Value>
[[gnu::noinline, gnu::flatten]] void measure(const Patch from, const Grid grid, int32_t* largest) {
  int32_t own[most_blocks];  // For each row of each block.
  cpu::Integers waiting[cpu::lanes];
  unsigned count = 0;
  const auto settle = [&](unsigned first) {
    cpu::Integers bits = cpu::greatest_of_each(waiting);
    if constexpr (std::same_as<Value, f16>) {
      bits = std::bit_cast<cpu::Integers>(cpu::widen<f16>(__builtin_convertvector(bits >> 16, cpu::Halves)));
    }
    std::memcpy(own + first, &bits, sizeof bits);
  };
  const auto take = [&](const std::byte* source, int columns) {
    waiting[count++ % cpu::lanes] = magnitudes<Value>(source, columns);
    if (count % cpu::lanes == 0) settle(count - cpu::lanes);
  };
  const auto take_all = [&](auto block) {
    for (int row = 0; row < from.rows; ++row) {
      const std::byte* source = from.at(row, 0);
      int rest = from.columns;
      for (; rest >= block; rest -= block, source += block * sizeof(Value)) take(source, block);
      if (rest > 0) take(source, rest);
    }
  };
  // A short block takes fewer instructions than a loop over it would.
  const bool is_short = [&]<int... Vectors>(std::integer_sequence<int, Vectors...>) {
    return (... || (grid.block_columns == Vectors * cpu::lanes &&
                    (take_all(std::integral_constant<int, Vectors * cpu::lanes>()), true)));
  }(std::integer_sequence<int, 1, 2, 4, 8>());
  if (!is_short) take_all(grid.block_columns);
  if (count % cpu::lanes != 0) {
    for (unsigned i = count % cpu::lanes; i < cpu::lanes; ++i) waiting[i] = waiting[0];
    settle(count / cpu::lanes * cpu::lanes);
  }

  const auto raise = [&](int64_t first, const int32_t* bits, int size) {
    for (int i = 0; i < size; ++i) largest[first + i] = std::max(largest[first + i], bits[i]);
  };
  if (grid.block_rows == 1) {
    raise(grid.top * grid.across, own, static_cast<int>(count));
  } else {
    grid.for_each_row(from.rows, [&](int row, int64_t first) { raise(first, own + row * grid.across, grid.across); });
  }
}

/// Converts a patch, and applies its block's entry in a table to each value. The source is prefetched `ahead`.
template <class From, class To, class Change>
[[gnu::noinline, gnu::flatten]] void convert_blocks(const Patch to, const Patch from, const int columns,
                                                    const Grid grid, const Change* table, int64_t ahead, bool streams) {
  const int span = std::max(grid.block_columns, group);
  const int shift = std::bit_width(static_cast<unsigned>(std::min(grid.block_columns, group) / cpu::lanes)) - 1;
  streams = streams && ((address_of(to.corner) | to.row_stride) & (line_bytes - 1)) == 0;

  // A group is encoded while the next is scaled. One after the other, they are too long a chain for the processor.
  cpu::Floats held[4] = {};
  std::byte* held_target = nullptr;
  grid.for_each_row(from.rows, [&](int row, int64_t first) {
    std::byte* target = to.at(row, 0);
    const std::byte* source = from.at(row, 0);
    const Change* changes = table + first;
    for (int column = 0, end = span; column < columns; column += group) {
      if (column == end) {
        changes += 4 >> shift;
        end += span;
      }
      prefetch_group<From>(source, ahead);
      const cpu::Floats ready[] = {held[0], held[1], held[2], held[3]};
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        held[i] =
            cpu::apply(changes[i >> shift], cpu::decode_floats<From>(source + cpu::bytes_of<From>(i * cpu::lanes)));
      }
      if (held_target != nullptr) [[likely]]
        store_codes(held_target, cpu::encode<To>(ready), streams);
      held_target = target;
      source += cpu::bytes_of<From>(group);
      target += cpu::bytes_of<To>(group);
    }
  });
  store_codes(held_target, cpu::encode<To>(held), streams);
}

/// Calls `body(Value{}, Code{})`.
template <class Body>
void with_types(const Scaled& problem, Body body) {
  const auto with_value = [&](auto value) {
    const auto with_code = [&](auto code) { body(value, code); };
    const Format format = problem.code_format;
    width(format) == 8 ? with_format<8>(format, with_code) : with_format<4>(format, with_code);
  };
  const Format format = problem.value_format;
  width(format) == 32 ? with_format<32>(format, with_value) : with_format<16>(format, with_value);
}

/// The scales of a rectangle of blocks. `Change` is made from a scale.
template <class Change>
class ScaleTable {
 public:
  /// `scales` lies over the tensor of scales.
  ScaleTable(const Scales& rules, Patch scales) : rules_(rules), scales_(scales) {
    if (scales_.columns == 1) scales_.column_stride = scales_.row_stride;
    if (scales_.is_one_run()) scales_.columns *= std::exchange(scales_.rows, 1);
  }

  [[nodiscard]] int size() const { return scales_.rows * scales_.columns; }
  [[nodiscard]] const Change* entries() const { return changes_.entries; }

  void read() {
    with_dense([&](const Scales& dense_rules, Patch dense_scales, int bytes) {
      copy_patch(dense_scales, scales_, bytes);
      changes_.fill(size(), [=](int i) { return dense_rules.read(int64_t{i} * bytes); });
    });
  }

  void choose(const int32_t* largest) {
    with_dense([&](const Scales& dense_rules, Patch dense_scales, int bytes) {
      changes_.fill(size(), [=](int i) { return dense_rules.choose(int64_t{i} * bytes, largest[i]); });
      copy_patch(scales_, dense_scales, bytes);
    });
  }

 private:
  // Loops over dense scales of a known format vectorize.
  template <class Body>
  [[gnu::noinline, gnu::flatten]] void with_dense(Body body) {
    alignas(line_bytes) std::byte bits[most_blocks * sizeof(float)];
    const float outer = rules_.outer();
    const auto run = [&](Format format) {
      const int bytes = width(format) / 8;
      body(Scales{bits, format, rules_.code_max, &outer}, dense(bits, scales_, bytes), bytes);
    };
    rules_.format == Format::f32    ? run(Format::f32)
    : rules_.format == Format::e8m0 ? run(Format::e8m0)
                                    : run(Format::e4m3);
  }

  const Scales& rules_;
  Patch scales_;
  cpu::Changes<Change, most_blocks> changes_;
};

}  // namespace tegula::layout::inline TEGULA_CPU_LEVEL
