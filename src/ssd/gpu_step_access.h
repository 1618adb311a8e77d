// How the step's threads reach global memory.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "tegula/tile/tile.h"

#include "runtime/view.h"

namespace tegula::ssd::step {

/// An element of any float type on its way from memory. Unlike `View::load` this has no branch, so a thread can ask for
/// several before it waits for one. Left empty, it is 0.
class Fetch {
 public:
  Fetch() = default;

  template <int Rank, class... Index>
  TEGULA_DEVICE explicit Fetch(const View<Rank>& view, Index... index) : dtype_(view.dtype) {
    const int is_wide = dtype_ == DType::f32;
    const int64_t offset = view.offset(static_cast<unsigned>(index)...) << is_wide;
    low_ = tile::load_global(static_cast<const uint16_t*>(view.data) + offset);
    high_ = tile::load_global(static_cast<const uint16_t*>(view.data) + offset + is_wide);
  }

  [[nodiscard]] TEGULA_DEVICE float value() const {
    const auto wide = std::bit_cast<float>(uint32_t{high_} << 16 | (dtype_ == DType::f32 ? low_ : 0U));
    return dtype_ == DType::f16 ? to_float(f16{low_}) : wide;
  }

 private:
  uint16_t low_ = 0;
  uint16_t high_ = 0;
  DType dtype_ = DType::f32;
};

/// Neighbouring values of one channel's state.
template <int Width>
using Columns = std::array<float, Width>;

/// Columns move 16 bytes at a time: `move(run, index)` reads or writes one such run.
template <int Width, class Move>
TEGULA_DEVICE void for_each_run(Columns<Width>& columns, Move move) {
  constexpr int size = std::min(Width, 4);
  auto runs = std::bit_cast<std::array<tile::Vector<float, size>, Width / size>>(columns);
  TEGULA_UNROLL
  for (int i = 0; i < Width / size; ++i) move(runs[i], i);
  columns = std::bit_cast<Columns<Width>>(runs);
}

/// For a state whose rows are contiguous and aligned to 16 bytes, as are those of a float32 A.
template <class T>
struct Vectors {
  static constexpr int width = 16 / sizeof(T);
  using Raw = tile::Vector<uint32_t, 4>;

  static bool fits(const View<4>& states, int size) {
    const int64_t counts = size | states.strides[0] | states.strides[1] | states.strides[2];
    return states.strides[3] == 1 && counts % width == 0 && reinterpret_cast<uintptr_t>(states.data) % 16 == 0;
  }

  static bool fits(const View<3>& A) {
    const bool is_aligned = (A.strides[0] | A.strides[1]) % 4 == 0 && reinterpret_cast<uintptr_t>(A.data) % 16 == 0;
    return A.strides[2] == 0 || (A.dtype == DType::f32 && A.strides[2] == 1 && is_aligned);
  }

  TEGULA_DEVICE static int64_t stride(const View<4>& /*states*/) { return 1; }

  TEGULA_DEVICE static void start_load(tile::Shared target, const View<4>& states, int64_t offset, bool exists) {
    tile::copy_async<16>(target, states.at<T>() + offset, exists ? 16 : 0);
  }

  TEGULA_DEVICE static Columns<width> widen(Raw raw) {
    if constexpr (Half<T>) {
      Columns<width> columns;
      TEGULA_UNROLL
      for (int i = 0; i < width; i += 2) {
        columns[i] = unpack<T>(raw[i / 2]).first;
        columns[i + 1] = unpack<T>(raw[i / 2]).second;
      }
      return columns;
    } else {
      return std::bit_cast<Columns<width>>(raw);
    }
  }

  TEGULA_DEVICE static void store(const View<4>& states, int64_t offset, const Columns<width>& columns) {
    Raw raw;
    if constexpr (Half<T>) {
      TEGULA_UNROLL
      for (int i = 0; i < width; i += 2) raw[i / 2] = pack<T>(columns[i], columns[i + 1]);
    } else {
      raw = std::bit_cast<Raw>(columns);
    }
    tile::store_global(reinterpret_cast<Raw*>(states.at<T>() + offset), raw);
  }

  TEGULA_DEVICE static Columns<width> rates(const View<3>& A, int head, int channel, int column) {
    Columns<width> rates{};
    for_each_run<width>(rates, [&]<class Run>(Run& run, int index) {
      run = tile::load_global(reinterpret_cast<const Run*>(A.at<float>(head, channel) + column) + index);
    });
    return rates;
  }
};

/// For any other.
struct Elements {
  static constexpr int width = 1;
  using Raw = float;

  TEGULA_DEVICE static int64_t stride(const View<4>& states) { return states.strides[3]; }

  TEGULA_DEVICE static void start_load(tile::Shared target, const View<4>& states, int64_t offset, bool exists) {
    tile::store_shared(target, exists ? flat(states).load(offset) : 0.0F);
  }

  TEGULA_DEVICE static Columns<1> widen(Raw raw) { return {raw}; }

  TEGULA_DEVICE static void store(const View<4>& states, int64_t offset, const Columns<1>& columns) {
    flat(states).store(columns[0], offset);
  }

  TEGULA_DEVICE static Columns<1> rates(const View<3>& A, int head, int channel, int column) {
    return {A.load(head, channel, column)};
  }

 private:
  TEGULA_DEVICE static View<1> flat(const View<4>& states) {
    View<1> view;
    view.data = states.data;
    view.strides[0] = 1;
    view.dtype = states.dtype;
    return view;
  }
};

}  // namespace tegula::ssd::step
