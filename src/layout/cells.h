// How the GPU shares out quantized tensors: in groups or cells if the values lie along the codes, and else in tiles.
#pragma once

#include <bit>

#include "layout/gpu.h"
#include "layout/offsets.h"

namespace tegula::layout {

constexpr int block_threads = 256;

/// Elements that a thread has in flight.
constexpr int thread_share = 16;

/// Whether each row's values are contiguous, and it consists of whole, aligned pieces of `thread_share` elements.
inline bool has_aligned_pieces(const Scaled& problem) {
  int64_t values = address_of(problem.values.origin) | problem.rows.values;
  int64_t codes = address_of(problem.codes.origin) | problem.rows.codes;
  for (const Scaled::Axis& axis : problem.batch()) {
    values |= axis.values;
    codes |= axis.codes;
  }
  return problem.columns.values == problem.value_size() && problem.columns.block % thread_share == 0 &&
         problem.columns.is_even() && values % 16 == 0 && codes % code_offset(problem.code_format, thread_share) == 0;
}

/// The values, codes and scale of each stretch of `length` columns, which is a block's width or part of the only one.
inline Offsets<3> stretches_of(const Scaled& problem, int64_t length) {
  const auto [size, block, values, codes, scales] = problem.rows;
  Offsets<3> offsets;
  offsets.append(problem.columns.size / length,
                 {length * problem.value_size(), code_offset(problem.code_format, length), problem.columns.scales});
  offsets.append(block, {values, codes, 0});
  offsets.append(size / block, {block * values, block * codes, scales});
  for (const Scaled::Axis& axis : problem.batch()) offsets.append(axis.size, {axis.values, axis.codes, axis.scales});
  return offsets;
}

/// The pieces of a regular tensor, numbered straight through: all are whole and aligned, and so are all blocks. A group
/// is a power of two of pieces that have one scale.
class Groups {
 public:
  struct Piece {
    int64_t values;
    int64_t codes;
    int64_t scale;
    bool exists;    ///< If not, the offsets are those of the last piece.
    bool is_first;  ///< In its group.
  };

  static bool suit(const Scaled& problem) {
    return has_aligned_pieces(problem) && problem.rows.is_even() &&
           (problem.columns.is_one_block() || std::has_single_bit(static_cast<uint64_t>(problem.columns.block))) &&
           stretches_of(problem, problem.columns.size).count * problem.columns.size / 2 <= Divider::most;
  }

  Groups(const Scaled& problem, int piece_length)
      : shift_(std::countr_zero(static_cast<uint64_t>(problem.columns.block / piece_length))),
        piece_values_(piece_length * problem.value_size()),
        piece_codes_(static_cast<int>(code_offset(problem.code_format, piece_length))),
        offsets_(stretches_of(problem, int64_t{piece_length} << shift_)),
        count_(static_cast<int>(offsets_.count << shift_)) {}

  [[nodiscard]] int count() const { return count_; }

  /// In a group.
  [[nodiscard]] TEGULA_DEVICE int pieces() const { return 1 << shift_; }

  [[nodiscard]] TEGULA_DEVICE Piece piece(int index) const {
    const int own = std::min(index, count_ - 1);
    const auto offsets = offsets_(own >> shift_);
    const int64_t place = own & (pieces() - 1);
    return {offsets[0] + place * piece_values_, offsets[1] + place * piece_codes_, offsets[2], own == index,
            place == 0};
  }

 private:
  int shift_;
  int piece_values_;
  int piece_codes_;
  Offsets<3> offsets_;
  int count_;
};

/// A cell is a rectangle with one scale: a block, or part of a block that spans the tensor. A team of threads takes it
/// in pieces, each a few neighbours in a row.
class Cells {
 public:
  /// This thread's cell. One past the last has no rows.
  struct Cell {
    int64_t values;
    int64_t codes;
    int64_t scale;
    int rows;
    int columns;
    int member;  ///< The thread's number in its team.
  };

  struct Piece {
    int64_t values;
    int64_t codes;
    int count;
  };

  /// Blocks that span an axis are cut along it, into cells of about `volume` elements.
  Cells(const Scaled& problem, int64_t volume, int piece_length, int least_team = 1)
      : value_row_(problem.rows.values),
        value_column_(problem.columns.values),
        code_row_(problem.rows.codes),
        code_format_(problem.code_format) {
    const int64_t columns =
        problem.columns.is_one_block() ? std::min(problem.columns.size, volume) : problem.columns.block;
    const int64_t rows =
        problem.rows.is_one_block() ? std::clamp<int64_t>(volume / columns, 1, problem.rows.size) : problem.rows.block;
    const int64_t across = ceil_div(problem.columns.size, columns);
    const int64_t down = ceil_div(problem.rows.size, rows);
    offsets_.append(across, {columns * value_column_, code_offset(code_format_, columns), problem.columns.scales});
    offsets_.append(down, {rows * value_row_, rows * code_row_, problem.rows.scales});
    for (const Scaled::Axis& axis : problem.batch()) offsets_.append(axis.size, {axis.values, axis.codes, axis.scales});
    is_countable_ = offsets_.count <= Divider::most - block_threads && rows * columns <= Divider::most / 2;
    if (!is_countable_) return;

    columns_ = {Divider(across), static_cast<int>(columns),
                static_cast<int>(problem.columns.size - (across - 1) * columns)};
    rows_ = {Divider(down), static_cast<int>(rows), static_cast<int>(problem.rows.size - (down - 1) * rows)};
    row_pieces_ = Divider(ceil_div(columns, piece_length));
    pieces_ = static_cast<int>(rows * row_pieces_.divisor());
    const int wanted = std::max(ceil_div(pieces_, thread_share / piece_length), std::min(least_team, pieces_));
    team_shift_ = static_cast<int>(std::bit_width(static_cast<unsigned>(std::min(wanted, block_threads) - 1)));
  }

  /// Whether cells and their pieces can be numbered in 32 bits.
  [[nodiscard]] bool is_countable() const { return is_countable_; }
  [[nodiscard]] int64_t blocks() const { return ceil_div(offsets_.count, block_threads >> team_shift_); }
  [[nodiscard]] TEGULA_HOST_DEVICE int team() const { return 1 << team_shift_; }

  /// The pieces that each thread takes.
  [[nodiscard]] TEGULA_DEVICE int steps() const { return (pieces_ + team() - 1) >> team_shift_; }

  [[nodiscard]] TEGULA_DEVICE Cell cell() const {
    const int own = tile::block_index() * (block_threads >> team_shift_) + (tile::thread_index() >> team_shift_);
    const int index = std::min(own, static_cast<int>(offsets_.count) - 1);
    const auto offsets = offsets_(index);
    const auto [line, across] = columns_.cells.divide(index);
    return {.values = offsets[0],
            .codes = offsets[1],
            .scale = offsets[2],
            .rows = own == index ? rows_.length(rows_.cells.divide(line).remainder) : 0,
            .columns = columns_.length(across),
            .member = tile::thread_index() & (team() - 1)};
  }

  template <int Length>
  [[nodiscard]] TEGULA_DEVICE Piece piece(const Cell& cell, int step) const {
    const auto [row, index] = row_pieces_.divide((step << team_shift_) + cell.member);
    const auto column = static_cast<uint32_t>(index * Length);
    return {.values = cell.values + static_cast<uint32_t>(row) * value_row_ + column * value_column_,
            .codes = cell.codes + static_cast<uint32_t>(row) * code_row_ + code_offset(code_format_, column),
            .count = row < cell.rows ? std::max(0, std::min(cell.columns - index * Length, Length)) : 0};
  }

  [[nodiscard]] TEGULA_DEVICE int64_t value_step() const { return value_column_; }

 private:
  struct Cut {
    Divider cells;
    int usual = 0;
    int last = 0;

    [[nodiscard]] TEGULA_DEVICE int length(int index) const { return index == cells.divisor() - 1 ? last : usual; }
  };

  int64_t value_row_;
  int64_t value_column_;
  int64_t code_row_;
  Format code_format_;
  bool is_countable_;
  Cut columns_;
  Cut rows_;
  Divider row_pieces_;
  int pieces_ = 0;
  int team_shift_ = 0;
  Offsets<3> offsets_;
};

/// Tiles of a tensor whose values are contiguous down the rows. Each piece of `thread_share` columns has one scale.
class Tiles {
 public:
  static constexpr int columns = 128;

  struct Tile {
    int64_t values;
    int64_t codes;
    int64_t matrix_scales;
    int top;
    int left;
    int rows;  ///< As far as the matrix reaches.
    int columns;
  };

  /// Narrow matrices would leave most of a tile empty, and their strided accesses share sectors anyway.
  static bool suit(const Scaled& problem) {
    return problem.is_transposed() && problem.rows.size >= 16 && problem.columns.size >= 32 &&
           (problem.columns.is_one_block() || problem.columns.block % thread_share == 0) &&
           std::max(problem.rows.size, problem.columns.size) <= Divider::most - columns;
  }

  Tiles(const Scaled& problem, int rows)
      : tile_rows_(rows),
        rows_(problem.rows),
        columns_(problem.columns),
        block_rows_(rows_.block),
        block_columns_(columns_.block) {
    corners_.append(ceil_div(rows_.size, rows), {rows * rows_.values, rows * rows_.codes, 0, rows, 0});
    corners_.append(ceil_div(columns_.size, columns),
                    {columns * columns_.values, code_offset(problem.code_format, columns), 0, 0, columns});
    for (const Scaled::Axis& axis : problem.batch())
      corners_.append(axis.size, {axis.values, axis.codes, axis.scales, 0, 0});
  }

  [[nodiscard]] int64_t blocks() const { return corners_.count; }
  [[nodiscard]] TEGULA_DEVICE int64_t value_column() const { return columns_.values; }
  [[nodiscard]] TEGULA_DEVICE int64_t code_row() const { return rows_.codes; }

  [[nodiscard]] TEGULA_DEVICE Tile tile() const {
    const auto corner = corners_(tile::block_index());
    const auto top = static_cast<int>(corner[3]);
    const auto left = static_cast<int>(corner[4]);
    return {corner[0],
            corner[1],
            corner[2],
            top,
            left,
            std::min(static_cast<int>(rows_.size) - top, tile_rows_),
            std::min(static_cast<int>(columns_.size) - left, int{columns})};
  }

  /// The offset of the scale of an element of the tile. Elements past the matrix take the nearest one's.
  [[nodiscard]] TEGULA_DEVICE int64_t scale(const Tile& tile, int row, int column) const {
    return tile.matrix_scales + block_rows_.quotient(tile.top + std::min(row, tile.rows - 1)) * rows_.scales +
           block_columns_.quotient(tile.left + std::min(column, tile.columns - 1)) * columns_.scales;
  }

 private:
  int tile_rows_;
  Scaled::Axis rows_;
  Scaled::Axis columns_;
  Divider block_rows_;
  Divider block_columns_;
  Offsets<5> corners_;
};

/// Calls `body.operator()<Size>()` with the size of the values.
template <class Body>
void with_value_size(const Scaled& problem, Body&& body) {
  return problem.value_size() == 2 ? body.template operator()<2>() : body.template operator()<4>();
}

}  // namespace tegula::layout
