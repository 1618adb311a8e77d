#include "mla/pool.h"

#include <array>

#include "tegula/math/cache_formats.h"

namespace tegula {

std::ostream& operator<<(std::ostream& out, CacheFormat format) {
  return out << cache_format_names.at(static_cast<size_t>(format));
}

namespace mla {
namespace {

// Engines keep quantized caches as raw bytes as often as in their own type.
void check_type(const Argument& argument, DType found, const PoolShape& shape) {
  if (shape.format == CacheFormat::plain) {
    if (found == shape.plain) return;
    argument.refuse("must have dtype ", shape.plain, ", found ", found,
                    size_of(found) == 1 ? ": a quantized cache needs its format named" : "");
  }
  const bool integers = shape.format == CacheFormat::int8 || shape.format == CacheFormat::int4;
  const DType own = integers ? DType::i8 : shape.format == CacheFormat::e5m2 ? DType::e5m2 : DType::e4m3;
  if (found != own && found != DType::u8 && found != DType::i8) {
    argument.refuse("must have dtype ", own, " or uint8 for the format ", shape.format, ", found ", found);
  }
}

void check_scaled_rows(const Argument& argument, const Tensor& pool, CacheFormat format, View<4>& rows) {
  const FormatFacts facts = facts_of(format);
  if (pool.shape[3] != facts.token_bytes) {
    argument.refuse("must have ", facts.token_bytes, " bytes a token for the format ", format, ", found shape ",
                    shape_of(pool));
  }
  if (facts.scales_in_block) {
    if (pool.shape[2] != 1 || (pool.shape[1] > 1 && pool.strides[1] != facts.token_bytes)) {
      argument.refuse("must have one KV head and contiguous pages for the format ", format, ", found strides ",
                      strides_of(pool), " for shape ", shape_of(pool));
    }
    rows.strides[1] = facts.row_bytes;
  }
  auto bits = reinterpret_cast<intptr_t>(rows.data);
  for (int axis = 0; axis < 3; ++axis) bits |= pool.shape[axis] > 1 ? rows.strides[axis] : 0;
  if (bits % 16 != 0) {
    argument.refuse("must have 16-byte aligned pages and rows for the format ", format, ", found strides ",
                    strides_of(pool), " from address ", pool.data);
  }
}

}  // namespace

FormatFacts facts_of(CacheFormat format) {
  return with_cache_format(format, []<class Format>() -> FormatFacts {
    if constexpr (Format::scaled) {
      return {true,
              Format::scales_in_block,
              Format::width,
              Format::value_width,
              Format::coded_columns,
              Format::row_bytes,
              Format::token_bytes};
    } else {
      return {};
    }
  });
}

View<4> read_pool(Argument argument, const Tensor& pool, const PoolShape& shape) {
  const bool scaled = facts_of(shape.format).scaled;
  check_type(argument, pool.dtype, shape);
  argument.shape({shape.pages, shape.page_size, shape.kv_heads, scaled ? Axis{"bytes"} : shape.width});
  argument.contiguous_last_axis();
  View<4> rows(pool);
  if (scaled) check_scaled_rows(argument, pool, shape.format, rows);
  return rows;
}

View<4> read_rope_pool(const Checker& check, const Tensor& rope, const Tensor& pool, CacheFormat format, int width) {
  const Argument argument = check("cache_rope", rope);
  if (facts_of(format).scaled) argument.refuse("must be left out, since rows of the format ", format, " hold it");
  const auto& sizes = pool.shape;
  return read_pool(argument, rope,
                   {format,
                    pool.dtype,
                    {"pages", sizes[0]},
                    {"page_size", sizes[1]},
                    {"kv_heads", sizes[2]},
                    {"rope_width", width}});
}

View<4> rope_of(View<4> rows, CacheFormat format, int column) {
  if (!rows) return rows;
  rows.data = static_cast<std::byte*>(rows.data) + with_cache_format(format, [&]<class Format>() -> int64_t {
                if constexpr (Format::scaled) return Format::rope_offset;
                return int64_t{column} * size_of(rows.dtype);
              });
  return rows;
}

const float* read_scale(Argument argument, const Tensor& scale) {
  argument.dtype({DType::f32});
  if (scale.elements() != 1) argument.refuse("must have one element, found shape ", shape_of(scale));
  return static_cast<const float*>(scale.data);
}

const float* read_cache_scale(const Checker& check, const std::optional<Tensor>& scale, CacheFormat format) {
  if (!scale) return nullptr;
  const Argument argument = check("cache_scale", *scale);
  if (format != CacheFormat::e4m3 && format != CacheFormat::e5m2) {
    argument.refuse("must come with the format e4m3 or e5m2, found ", format);
  }
  return read_scale(argument, *scale);
}

}  // namespace mla
}  // namespace tegula
