// Number formats that are known only at run time. Kernels are compiled for each width, and switch on the format around
// a whole run of values.
#pragma once

#include <cstdint>

#include "tegula/math/formats.h"

namespace tegula::layout {

enum class Format : uint8_t { f32, f16, bf16, e4m3, e5m2, e4m3fnuz, e5m2fnuz, i8, e2m1, i4, e8m0 };

/// In bits.
TEGULA_HOST_DEVICE constexpr int width(Format format) {
  if (format == Format::e2m1 || format == Format::i4) return 4;
  return format == Format::f32 ? 32 : format == Format::f16 || format == Format::bf16 ? 16 : 8;
}

/// The offset of a column's code in its row.
TEGULA_HOST_DEVICE int64_t code_offset(Format format, int64_t column) {
  return width(format) == 4 ? column >> 1 : column;
}

/// Calls `body(T{})` with the type of a format of values that has `Width` bits.
template <int Width, class Body>
TEGULA_HOST_DEVICE auto with_format([[maybe_unused]] Format format, Body body) {
  if constexpr (Width == 32) {
    return body(float{});
  } else if constexpr (Width == 16) {
    return format == Format::bf16 ? body(bf16{}) : body(f16{});
  } else if constexpr (Width == 4) {
    return format == Format::e2m1 ? body(e2m1{}) : body(i4{});
  } else {
    if (format == Format::e4m3) return body(e4m3{});
    if (format == Format::e5m2) return body(e5m2{});
    if (format == Format::i8) return body(i8{});
    return format == Format::e4m3fnuz ? body(e4m3fnuz{}) : body(e5m2fnuz{});
  }
}

/// Calls `body.operator()<Size>()` for elements of 1, 2 or 4 bytes.
template <class Body>
void with_size(int size, Body&& body) {
  if (size == 1) return body.template operator()<1>();
  return size == 2 ? body.template operator()<2>() : body.template operator()<4>();
}

/// Devices differ in which NaN their arithmetic gives, so outputs hold only one.
TEGULA_HOST_DEVICE float with_plain_nan(float value) { return std::isnan(value) ? plain_nan : value; }

}  // namespace tegula::layout
