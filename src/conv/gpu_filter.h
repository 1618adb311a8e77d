// A GPU thread's filter and states in few, wide loads. Their tensors usually have all of a channel's values together.
#pragma once

#include "conv/walk.h"
#include "runtime/channels.h"

namespace tegula::conv {

/// `Size` values of each of a thread's channels, which lie one channel after another, in elements of type T.
template <class Channels, class T, int Size>
struct Interleaved {
  static constexpr int run = 16 / sizeof(T);
  static constexpr int runs = Channels::width * Size / run;
  using Run = gpu::Channels<T>;
  using Values = Channels::Values;

  TEGULA_DEVICE static void load(Values* target, const T* first) {
    typename Run::Raw raw[runs];
    TEGULA_UNROLL
    for (int i = 0; i < runs; ++i) raw[i] = tile::load_global(reinterpret_cast<const typename Run::Raw*>(first) + i);
    TEGULA_UNROLL
    for (int i = 0; i < runs * run; ++i) target[i % Size].values[i / Size] = Run::widen(raw[i / run])[i % run];
  }

  TEGULA_DEVICE static void store(T* first, const Values* source) {
    TEGULA_UNROLL
    for (int i = 0; i < runs; ++i) {
      const auto values =
          Run::Values::generate([&](int j) { return source[(i * run + j) % Size][(i * run + j) / Size]; });
      tile::store_global(reinterpret_cast<typename Run::Raw*>(first) + i, Run::narrow(values));
    }
  }
};

/// Whether the filter is full, dense and aligned, in x's type or float32.
inline bool has_dense_filter(const Filter& p) {
  const auto has_usual_type = [&](const auto& view) { return view.dtype == p.x.dtype || view.dtype == DType::f32; };
  return p.width == most_width && p.weight.strides[0] == most_width && p.weight.strides[1] == 1 &&
         reinterpret_cast<uintptr_t>(p.weight.data) % 16 == 0 && gpu::fits(p.bias, 0) && has_usual_type(p.weight) &&
         has_usual_type(p.bias);
}

template <class T, int Alignment>
TEGULA_DEVICE auto dense_taps(const Filter& p, gpu::Channels<T, Alignment> at) {
  using Channels = gpu::Channels<T, Alignment>;
  Taps<Channels> taps;
  taps.bias = at.parameter(p.bias);
  if (Half<T> && p.weight.dtype == DType::f32) {
    Interleaved<Channels, float, most_width>::load(taps.weights, p.weight.at<float>() + at.first * most_width);
  } else {
    Interleaved<Channels, T, most_width>::load(taps.weights, p.weight.at<T>() + at.first * most_width);
  }
  return taps;
}

template <class Channels>
TEGULA_DEVICE Taps<Channels> taps_of(const Filter& p, Channels at, bool is_dense) {
  if constexpr (Channels::is_wide) {
    if (is_dense) return dense_taps(p, at);
  }
  return Taps<Channels>::gather(p, at);
}

}  // namespace tegula::conv
