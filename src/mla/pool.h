// Checks of a cache against its format, for the operations that write it, read it and attend to it.
#pragma once

#include "tegula/cache_format.h"

#include "runtime/check.h"
#include "runtime/view.h"

namespace tegula::mla {

/// What a front needs of a format's traits.
struct FormatFacts {
  bool scaled = false;  ///< The rest is 0 unless this is set.
  bool scales_in_block = false;
  int width = 0;
  int value_width = 0;
  int coded_columns = 0;
  int row_bytes = 0;
  int token_bytes = 0;
};

FormatFacts facts_of(CacheFormat format);

/// A pool as it is expected to be.
struct PoolShape {
  CacheFormat format;
  DType plain;  ///< The type of a plain cache.
  Axis pages;
  Axis page_size;
  Axis kv_heads;
  Axis width;  ///< In columns. A scaled format has its own.
};

/// Checks a pool, and gives the view of its rows: [page, token, KV head, column].
View<4> read_pool(Argument argument, const Tensor& pool, const PoolShape& shape);

/// Checks `cache_rope` against the pool that has passed `read_pool`. A negative `width` allows any.
View<4> read_rope_pool(const Checker& check, const Tensor& rope, const Tensor& pool, CacheFormat format, int width);

/// The view that begins at one of the columns of a uniform format, or at the RoPE columns of a scaled one.
View<4> rope_of(View<4> rows, CacheFormat format, int column);

/// Checks the one scale of an e4m3 or e5m2 tensor.
const float* read_scale(Argument argument, const Tensor& scale);
const float* read_cache_scale(const Checker& check, const std::optional<Tensor>& scale, CacheFormat format);

}  // namespace tegula::mla
