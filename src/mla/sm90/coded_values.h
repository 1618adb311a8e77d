// The two value groups for a quantized cache. Each widens half of the columns in registers, and sums them by weight.
#pragma once

#include "mla/sm90/coded_layout.h"
#include "mla/sm90/summing.h"

namespace tegula::mla::sm90::coded {

template <class Loop>
class Summer : Summing<Loop> {
  using Format = typename Loop::Format;
  using Codes = ColumnCodes<typename Loop::Code, warpgroup_warps, Loop::value_width / 64>;
  using Values = typename Codes::Target;
  using Slice = Accumulator<Values::rows, Loop::rows, warpgroup_warps>;
  using Sums = Slice[Codes::targets];
  using Keys = typename Values::Columns;

 public:
  TEGULA_DEVICE Summer(const Split& split, int side, bool paired)
      : split_(split),
        side_(side),
        column_(side * (Loop::value_width / 2) + Codes::run_start()),
        has_rope_(Loop::rope_in_value && uniform(column_) >= Loop::Staged::coded_columns),
        paired_(paired) {}

  TEGULA_DEVICE void run() {
    Loop::for_each_piece(piece_, [&](int tiles) {
      if (side_ == left) Summer::place_rows(split_, piece_);
      Sums sums;
      Summer::clear(sums);
      TEGULA_NO_UNROLL
      for (; tiles > 0; --tiles) {
        add_step(sums);
        Loop::release(Loop::released(left)[at_], paired_);
        at_.advance(Loop::stages);
        buffer_ ^= 1;
      }
      const bool whole = Summer::normalize(piece_, side_, sums);
      if (whole && split_.problem.out.dtype == DType::bf16) {
        write_rows<bf16>(sums);
      } else {
        write_rows<f16>(sums);
      }
      sync_group(side_);  // The exchange has been read.
      if (!whole) Summer::write_scales(split_, piece_, side_);
      Summer::close(piece_);
    });
  }

 private:
  /// This lane's run of 16 keys as it is stored, and their ratios, two to a word.
  struct Stored {
    Codes codes;
    uint32_t ratios[Keys::slots / 2];
  };

  [[nodiscard]] TEGULA_DEVICE Stored read(int top) const {
    Stored stored;
    stored.codes.load(Loop::keys(at_), top, column_ * Loop::Code::width / 8);
    if constexpr (Format::scaled) {
      TEGULA_UNROLL
      for (int slot = 0; slot < Keys::slots; slot += 2)
        stored.ratios[slot / 2] =
            load_shared<uint32_t>(Loop::ratio(at_, column_ / Format::group, top + Keys::at(slot)));
    }
    return stored;
  }

  /// In a full loop with ratios, the products drain after every 16 keys. Otherwise ptxas widens further ahead than
  /// its registers allow, and then serializes all products.
  TEGULA_DEVICE void add_step(Sums& sums) const {
    Loop::weighed().wait(at_);
    Summer::begin_step(at_, sums);
    constexpr int run = Format::scaled && Loop::full ? Values::columns : tile_keys;
    Stored stored = read(0);
    TEGULA_NO_UNROLL
    for (int first = 0; first < tile_keys; first += run) {
      Values values[Codes::targets];
      TEGULA_UNROLL
      for (int top = 0; top < run; top += Values::columns) start_keys(sums, values, stored, first + top);
      Summer::wait(sums);
    }
  }

  /// One slice is widened while the tensor cores take those before. Leaves the next 16 keys in `stored`.
  TEGULA_DEVICE void start_keys(Sums& sums, Values* values, Stored& stored, int top) const {
    TEGULA_UNROLL
    for (int slice = 0; slice < Codes::targets; ++slice) {
      wait_products<Loop::full ? 1 : Codes::targets - 1>();
      if (has_rope_) {
        Codes::load_dealt(values[slice], slice, Loop::keys(at_).at(top, 0) + rope_offset_);
      } else {
        stored.codes.widen(values[slice], slice, [&](Column key, uint32_t pair) {
          return Format::scaled ? combine_pairs<'*'>(pair, stored.ratios[key.slot / 2]) : pair;
        });
      }
      if (slice + 1 == Codes::targets) stored = read((top + Values::columns) % tile_keys);
      start_product(sums[slice], values[slice], section<Values::columns, Loop::rows>(Loop::weights(buffer_), top));
      commit_products();
    }
  }

  template <class T>
  TEGULA_DEVICE void write_rows(const Sums& sums) const {
    const int rows = Loop::piece(piece_).rows;
    TEGULA_UNROLL
    for (int slot = 0; slot < Loop::query_slots; ++slot) {
      const Column row = Slice::Columns::at(slot);
      Vector<uint32_t, Codes::run / 2> run;
      TEGULA_UNROLL
      for (int slice = 0; slice < Codes::targets; ++slice)
        run[slice] = pack<T>(sums[slice](Slice::Rows::at(0), row), sums[slice](Slice::Rows::at(1), row));
      Summer::write(piece_, rows, row, column_, run);
    }
  }

  const Split& split_;
  int side_;
  int column_;     ///< Where this lane's run begins.
  bool has_rope_;  ///< Whether this warp's columns are the RoPE part, which the score group converts in its place.
  int rope_offset_ = afresh(Loop::Staged::coded_columns + Codes::template dealt_offset<Loop::Staged::bytes | 16>());
  bool paired_;
  Cursor piece_;
  Cursor at_;
  int buffer_ = 0;
};

}  // namespace tegula::mla::sm90::coded
