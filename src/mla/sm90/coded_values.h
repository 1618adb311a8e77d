// The two value groups for a quantized cache. Each widens half of the columns in registers, and sums them by weight.
#pragma once

#include "mla/sm90/coded_layout.h"
#include "mla/sm90/summing.h"

namespace tegula::mla::sm90::coded {

template <class Loop>
class Summer : Summing<Loop> {
  using Format = typename Loop::Format;
  using Codes = ColumnCodes<typename Loop::Code, warpgroup_warps>;
  using Values = typename Codes::Target;
  using Slice = Accumulator<Values::rows, Loop::rows, warpgroup_warps>;
  using Sums = Slice[Codes::targets];
  using Keys = typename Values::Columns;
  static constexpr int pitch = Loop::Keys::pitch;

 public:
  TEGULA_DEVICE Summer(const Split& split, int side, bool paired)
      : split_(split), side_(side), column_(side * (value_width / 2) + Codes::run_start()), paired_(paired) {}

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
    Vector<uint32_t, 4> rope[Keys::slots];  ///< In the warp that has the RoPE columns, unless the loop is heavy.
  };

  [[nodiscard]] TEGULA_DEVICE Stored read(int top) const {
    Stored stored;
    stored.codes.template load<pitch>(Loop::keys(at_).at(0, column_ * Loop::Code::width / 8), top);
    if constexpr (Format::scaled) {
      TEGULA_UNROLL
      for (int slot = 0; slot < Keys::slots; slot += 2)
        stored.ratios[slot / 2] =
            load_shared<uint32_t>(Loop::ratio(at_, column_ / Format::group, top + Keys::at(slot)));
    }
    if (!Loop::heavy && has_rope()) {
      TEGULA_UNROLL
      for (int slot = 0; slot < Keys::slots; ++slot) stored.rope[slot] = read_rope(top + Keys::at(slot));
    }
    return stored;
  }

  [[nodiscard]] TEGULA_DEVICE bool has_rope() const {
    return Loop::rope_in_value && column_ >= Loop::Staged::coded_columns;
  }

  [[nodiscard]] TEGULA_DEVICE Vector<uint32_t, 4> read_rope(int key) const {
    constexpr int coded = Loop::Staged::coded_columns;
    return load_shared<Vector<uint32_t, 4>>(Loop::keys(at_).at(key, coded + (column_ - coded) * int{sizeof(bf16)}));
  }

  /// While one group widens 16 keys, the tensor cores take the other's.
  TEGULA_DEVICE void add_step(Sums& sums) const {
    Loop::weighed(left).wait(at_);
    Summer::begin_step(at_, sums);
    Stored stored = read(0);
    TEGULA_NO_UNROLL
    for (int top = 0; top < tile_keys; top += Values::columns) {
      Values values[Codes::targets];
      TEGULA_UNROLL
      for (int slice = 0; slice < Codes::targets; ++slice) {
        if (Loop::heavy && slice >= 2) wait_products<1>();  // There are registers for only two.
        if (has_rope()) {
          convert_rope(values[slice], slice, stored, top);
        } else {
          stored.codes.widen(values[slice], slice, [&](Column key, uint32_t pair) {
            return Format::scaled ? combine_pairs<'*'>(pair, stored.ratios[key.slot / 2]) : pair;
          });
        }
        start_product(sums[slice], values[slice],
                      Loop::weights(buffer_).template part<Values::columns, Loop::rows>(top, 0));
        commit_products();
      }
      stored = read((top + Values::columns) % tile_keys);
      wait_products(sums[0], sums[1], sums[2], sums[3]);
    }
  }

  TEGULA_DEVICE void convert_rope(Values& values, int slice, const Stored& stored, int top) const {
    Codes::generate(values, slice, [&](Column key, int index) {
      const auto element = [&](int next) {
        const auto run = Loop::heavy ? read_rope(top + key + next) : stored.rope[key.slot + next];
        const FloatPair pair = unpack<bf16>(run[index / 2]);
        return index % 2 == 0 ? pair.first : pair.second;
      };
      const FloatPair inverses = unpack<bf16>(stored.ratios[key.slot / 2]);
      return pack<f16>(element(0) * inverses.first, element(1) * inverses.second);
    });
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
  int column_;  ///< Where this lane's run begins.
  bool paired_;
  Cursor piece_;
  Cursor at_;
  int buffer_ = 0;
};

}  // namespace tegula::mla::sm90::coded
