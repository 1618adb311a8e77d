#pragma once

#include <cstdint>
#include <iosfwd>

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

std::ostream& operator<<(std::ostream& out, CacheFormat format);

}  // namespace tegula
