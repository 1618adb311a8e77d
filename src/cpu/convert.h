// Moves vectors of float to and from tensors of any float type, stride and length.
#pragma once

#include <algorithm>
#include <climits>
#include <cstring>
#include <span>

#include "tegula/math/half.h"

#include "cpu/vector.h"
#include "runtime/view.h"

namespace tegula::cpu::inline TEGULA_CPU_LEVEL {

using Halves = Vector<uint16_t>;

// GCC 12 makes four instructions of the portable form.
[[gnu::always_inline]] inline Words zero_extend(Halves bits) {
#ifdef __AVX512F__
  return std::bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, std::bit_cast<__m256i>(bits)));
#elif defined(__AVX2__)
  return std::bit_cast<Words>(_mm256_cvtepu16_epi32(std::bit_cast<__m128i>(bits)));
#else
  return __builtin_convertvector(bits, Words);
#endif
}

template <Half T>
[[gnu::always_inline]] inline Floats widen(Halves bits) {
  if constexpr (std::same_as<T, bf16>) return std::bit_cast<Floats>(zero_extend(bits) << 16);
#ifdef __AVX512F__
  return _mm512_maskz_cvtph_ps(0xffff, std::bit_cast<__m256i>(bits));
#elif defined(__AVX2__) && defined(__F16C__)
  return _mm256_cvtph_ps(std::bit_cast<__m128i>(bits));
#elif defined(__aarch64__)
  return vcvt_f32_f16(std::bit_cast<float16x4_t>(bits));
#else
  // A subnormal is read as if it had the lowest normal exponent, and then loses its leading 1.
  const Words placed = (zero_extend(bits) & 0x7fff) << 13;
  const auto subnormal = std::bit_cast<Words>(std::bit_cast<Floats>(placed + (113 << 23)) - 0x1p-14F);
  const Words normal = placed + (placed >= 31 << 23 ? broadcast(224U << 23) : broadcast(112U << 23));
  return std::bit_cast<Floats>((placed < 1 << 23 ? subnormal : normal) | zero_extend(bits & 0x8000) << 16);
#endif
}

/// The code is in the low half of each word.
[[gnu::always_inline]] inline Words round_to_bf16(Floats values) {
  const auto bits = std::bit_cast<Words>(values);
  const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return values != values ? broadcast(0x7fffU)
                          : rounded;  // NOLINT(misc-redundant-expression): NaN differs from itself.
}

/// Rounds as `from_float` does, but the instruction for bfloat16 flushes subnormals.
template <Half T>
[[gnu::always_inline]] inline Halves narrow(Floats values) {
  if constexpr (std::same_as<T, bf16>) {
#ifdef __AVX512BF16__
    return std::bit_cast<Halves>(_mm512_cvtneps_pbh(values));
#else
    return __builtin_convertvector(round_to_bf16(values), Halves);
#endif
  }
#ifdef __AVX512F__
  return std::bit_cast<Halves>(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__) && defined(__F16C__)
  return std::bit_cast<Halves>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return std::bit_cast<Halves>(vcvt_f16_f32(values));
#else
  return std::bit_cast<Halves>(__builtin_convertvector(values, Vector<_Float16>));
#endif
}

/// What the compiler knows of some lines: nothing, or their type, that they are dense, and that every access is whole.
/// Accesses to known lines have no branches.
enum class Known : uint8_t { nothing, f32, bf16 };

/// Calls `body.operator()<Known>()`.
template <class Body>
[[gnu::always_inline]] inline void with_known(DType dtype, bool is_dense_and_whole, Body body) {
  if (is_dense_and_whole && dtype == DType::bf16) return body.template operator()<Known::bf16>();
  if (is_dense_and_whole && dtype == DType::f32) return body.template operator()<Known::f32>();
  body.template operator()<Known::nothing>();
}

/// `size` elements along the last axis of a float32, float16 or bfloat16 tensor. Past its end, reads give zeros and
/// writes do nothing.
class Line {
 public:
  Line() = default;

  /// Starts at an element of the tensor.
  template <int Rank, class... Index>
  Line(const View<Rank>& view, int size, Index... index)
      : data_(view.dtype == DType::f32 ? static_cast<void*>(view.template at<float>(index...))
                                       : view.template at<uint16_t>(index...)),
        stride_(view.strides[Rank - 1]),
        size_(size),
        dtype_(view.dtype) {}

  /// The same along another axis.
  template <int Rank, class... Index>
  static Line along(const View<Rank>& view, int axis, int size, Index... index) {
    Line line(view, size, index...);
    line.stride_ = view.strides[axis];
    return line;
  }

  template <Known What>
  [[nodiscard, gnu::always_inline]] Line as() const {
    Line line = *this;
    if constexpr (What != Known::nothing) {
      line.stride_ = 1;
      line.size_ = INT_MAX;
      line.dtype_ = What == Known::f32 ? DType::f32 : DType::bf16;
    }
    return line;
  }

  /// Calls `body(line)` with all that is known of a line whose first `width` elements are accessed.
  template <class Body>
  [[gnu::always_inline]] void with_width(int width, Body body) const {
    with_known(dtype_, stride_ == 1 && width <= size_, [&]<Known What>() { body(as<What>()); });
  }

  [[nodiscard, gnu::always_inline]] Floats load(int first) const {
    if (dtype_ == DType::f32) return load_bits<float, lanes>(first);
    const Halves bits = load_bits<uint16_t, lanes>(first);
    return dtype_ == DType::bf16 ? widen<bf16>(bits) : widen<f16>(bits);
  }

  [[gnu::always_inline]] void store(int first, Floats values) const {
    if (dtype_ == DType::f32) {
      store_bits<float>(first, values);
    } else {
      store_bits<uint16_t>(first, dtype_ == DType::bf16 ? narrow<bf16>(values) : narrow<f16>(values));
    }
  }

  /// `Count` elements as they are. T has their size.
  template <class T, int Count>
  [[nodiscard, gnu::always_inline]] Vector<T, Count> load_bits(int first) const {
    const T* source = static_cast<const T*>(data_) + first * stride_;
    if (stride_ != 1 || first + Count > size_) [[unlikely]] {
      return gather<T, Count>(source, stride_, size_ - first);
    }
    Vector<T, Count> bits;
    std::memcpy(&bits, source, sizeof bits);
    return bits;
  }

  /// Empty if the line is strided.
  [[nodiscard]] std::span<const std::byte> dense_bytes() const {
    return {static_cast<const std::byte*>(data_), stride_ == 1 ? size_ * size_t{dtype_ == DType::f32 ? 4U : 2U} : 0};
  }

  [[gnu::always_inline]] void prefetch(int first, int64_t bytes = 0) const {
    cpu::prefetch(reinterpret_cast<uintptr_t>(data_) + bytes + first * stride_ * (dtype_ == DType::f32 ? 4 : 2));
  }

  [[nodiscard, gnu::always_inline]] Line moved(int64_t bytes) const {
    Line other = *this;
    other.data_ = static_cast<std::byte*>(data_) + bytes;
    return other;
  }

 private:
  template <class T>
  [[gnu::always_inline]] void store_bits(int first, Vector<T> bits) const {
    T* target = static_cast<T*>(data_) + first * stride_;
    if (stride_ != 1 || first + lanes > size_) [[unlikely]] {
      scatter<T>(target, stride_, size_ - first, bits);
    } else {
      std::memcpy(target, &bits, sizeof bits);
    }
  }

  // The mask of 16-bit lanes for fewer elements than fill a vector.
  template <class T>
  static uint32_t first_halves(int count) {
    return (1U << std::max(count, 0) * sizeof(T) / 2) - 1;
  }

  template <class T, int Count>
  [[gnu::noinline]] static Vector<T, Count> gather(const T* source, int64_t stride, int count) {
    Vector<T, Count> bits{};
    if (stride == 0 && count >= Count) return *source - bits;
#ifdef __AVX512F__
    if (stride == 1) {
      const __m512i loaded = _mm512_maskz_loadu_epi16(first_halves<T>(count), source);
      std::memcpy(&bits, &loaded, sizeof bits);
      return bits;
    }
#endif
    for (int i = 0; i < std::min(count, Count); ++i) bits[i] = source[i * stride];
    return bits;
  }

  template <class T>
  [[gnu::noinline]] static void scatter(T* target, int64_t stride, int count, Vector<T> bits) {
#ifdef __AVX512F__
    if (stride == 1) {
      __m512i stored{};
      std::memcpy(&stored, &bits, sizeof bits);
      return _mm512_mask_storeu_epi16(target, first_halves<T>(count), stored);
    }
#endif
    for (int i = 0; i < std::min(count, lanes); ++i) target[i * stride] = bits[i];
  }

  void* data_;
  int64_t stride_;
  int size_;
  DType dtype_;
};

/// Lines at even distances: `count` of them, down the axis with the stride given.
struct Lines {
  Line first;
  int64_t stride_bytes;
  int count;

  template <int Rank, class... Index>
  Lines(const View<Rank>& view, int axis, int count, int size, Index... index)
      : first(view, size, index...),
        stride_bytes(view.strides[axis] * (view.dtype == DType::f32 ? 4 : 2)),
        count(count) {}

  [[gnu::always_inline]] Line operator[](int index) const { return first.moved(index * stride_bytes); }

  /// The line may be past the last.
  [[gnu::always_inline]] void prefetch(int index, int element) const { first.prefetch(element, index * stride_bytes); }

  /// Calls `body(lines)`, as `Line::with_width` does.
  template <class Body>
  [[gnu::always_inline]] void with_width(int width, Body body) const {
    first.with_width(width, [&](Line known) {
      Lines lines = *this;
      lines.first = known;
      body(lines);
    });
  }
};

}  // namespace tegula::cpu::inline TEGULA_CPU_LEVEL
