#pragma once

#include <array>
#include <cstdint>
#include <iosfwd>
#include <string_view>

namespace tegula {

/// What the bytes of an MLA cache mean. tegula/math/cache_formats.h defines each layout.
enum class CacheFormat : uint8_t {
  plain,         ///< bfloat16 or float16, like the queries.
  e4m3,          ///< A byte for each column, and one scale for the tensor.
  e5m2,          ///< Likewise.
  deepseek_v32,  ///< 656 bytes a token, for widths 576/512.
  deepseek_v4,   ///< 584 bytes a token, for widths 512/512.
  int8,          ///< 656 bytes a token, for widths 576/512.
  int4,          ///< 416 bytes a token, for widths 576/512.
};

/// In the order of `CacheFormat`.
constexpr std::array<std::string_view, 7> cache_format_names = {"plain",       "e4m3", "e5m2", "deepseek_v32",
                                                                "deepseek_v4", "int8", "int4"};

std::ostream& operator<<(std::ostream& out, CacheFormat format);

}  // namespace tegula
