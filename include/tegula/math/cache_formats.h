// The byte layouts of an MLA cache, for writers and readers on every device. A value is its code times its scale.
#pragma once

#include <cstddef>

#include "tegula/cache_format.h"
#include "tegula/math/formats.h"

namespace tegula::cache {

/// Rows of any width, whose columns all have one type. The 8-bit types may have one scale for the whole tensor.
template <class CodeType>
struct Uniform {
  using Code = CodeType;

  static constexpr bool scaled = false;
  static constexpr int stride_bytes = sizeof(Code);  ///< The unit of the tensor's strides.
};

enum class Scales : uint8_t {
  in_row,    ///< Between a row's codes and its RoPE columns.
  in_block,  ///< Behind all rows of a page, padded to 8 bytes a token.
};

/// A row begins with codes, of which each `Group` share a scale, and ends with 64 bfloat16 RoPE columns. Rows and pages
/// are 16-byte aligned. A scale may have either sign, and is NaN if its group held a NaN or an infinity.
template <class CodeType, int CodedColumns, int Group, class ScaleType, Scales Place>
struct Scaled {
  using Code = CodeType;
  using Scale = ScaleType;
  using Rope = bf16;

  static constexpr bool scaled = true;
  static constexpr int stride_bytes = 1;
  static constexpr bool scales_in_block = Place == Scales::in_block;

  static constexpr int coded_columns = CodedColumns;
  static constexpr int rope_columns = 64;
  static constexpr int width = coded_columns + rope_columns;
  static constexpr int value_width = 512;  ///< Where fewer columns are coded, the value includes the RoPE columns.
  static constexpr int group = Group;
  static constexpr int groups = coded_columns / group;

  static constexpr int code_bytes = coded_columns * width_of<Code> / 8;
  static constexpr int scale_bytes = (groups * int{sizeof(Scale)} + 7) / 8 * 8;
  static constexpr int rope_bytes = rope_columns * sizeof(Rope);
  static constexpr int scale_offset = code_bytes;  ///< Unless `scales_in_block`.
  static constexpr int rope_offset = code_bytes + (scales_in_block ? 0 : scale_bytes);
  static constexpr int row_bytes = rope_offset + rope_bytes;
  static constexpr int token_bytes = code_bytes + scale_bytes + rope_bytes;

  /// From the start of a token's row to its scales.
  TEGULA_HOST_DEVICE static constexpr int64_t to_scales(int token, int page_size) {
    return scales_in_block ? int64_t{page_size - token} * row_bytes + int64_t{token} * scale_bytes : scale_offset;
  }
};

using E4m3 = Uniform<e4m3>;
using E5m2 = Uniform<e5m2>;
using DeepSeekV32 = Scaled<e4m3, 512, 128, float, Scales::in_row>;
using DeepSeekV4 = Scaled<e4m3, 448, 64, e8m0, Scales::in_block>;
using Int8 = Scaled<i8, 512, 128, float, Scales::in_row>;
using Int4 = Scaled<i4, 512, 32, bf16, Scales::in_row>;

/// Where the parts of one token lie.
struct Row {
  std::byte* codes = nullptr;
  std::byte* rope = nullptr;    ///< In a uniform format, the columns that follow the value.
  std::byte* scales = nullptr;  ///< In a scaled format.

  TEGULA_HOST_DEVICE explicit operator bool() const { return codes != nullptr; }
};

/// Element `index` of an array of any number format, 4-bit ones included.
template <class T>
TEGULA_HOST_DEVICE float element(const std::byte* array, int index) {
  if constexpr (width_of<T> == 4) {
    return T::decode(static_cast<uint32_t>(array[index / 2]) >> (index % 2 * 4));
  } else {
    return to_float(reinterpret_cast<const T*>(array)[index]);
  }
}

/// One column of a row, without the tensor's scale. `value_width` matters only to uniform formats.
template <class Format>
TEGULA_HOST_DEVICE float column_of(const Row& row, int column, int value_width) {
  using Code = typename Format::Code;
  if constexpr (Format::scaled) {
    if (column >= Format::coded_columns) return element<bf16>(row.rope, column - Format::coded_columns);
    return element<Code>(row.codes, column) * element<typename Format::Scale>(row.scales, column / Format::group);
  } else {
    return column < value_width ? element<Code>(row.codes, column) : element<Code>(row.rope, column - value_width);
  }
}

}  // namespace tegula::cache

namespace tegula {

/// Calls `body.operator()<Format>()` with a format's traits. `Plain` is the type of a plain cache.
template <Half Plain = bf16, class Body>
constexpr decltype(auto) with_cache_format(CacheFormat format, Body&& body) {
  switch (format) {
    case CacheFormat::e4m3:
      return body.template operator()<cache::E4m3>();
    case CacheFormat::e5m2:
      return body.template operator()<cache::E5m2>();
    case CacheFormat::deepseek_v32:
      return body.template operator()<cache::DeepSeekV32>();
    case CacheFormat::deepseek_v4:
      return body.template operator()<cache::DeepSeekV4>();
    case CacheFormat::int8:
      return body.template operator()<cache::Int8>();
    case CacheFormat::int4:
      return body.template operator()<cache::Int4>();
    default:
      return body.template operator()<cache::Uniform<Plain>>();
  }
}

}  // namespace tegula
