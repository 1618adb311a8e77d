// The CPU kernels of mla_write and mla_gather. A row goes through a buffer of floats.
#include <algorithm>
#include <cstring>

#include "cpu/codes.h"
#include "cpu/scaling.h"
#include "mla/transfer.h"
#include "runtime/threads.h"

namespace tegula::mla::inline TEGULA_CPU_LEVEL {
namespace {

using cpu::bytes_of;
using cpu::Floats;
using cpu::lanes;

constexpr int buffer_columns = 576;
constexpr int together = 4 * lanes;  // Values that are encoded at once.

constexpr auto unchanged = [](int /*column*/, Floats values) { return values; };

/// Decodes whole vectors, the last of which is filled with zeros. `change(column, values)` is applied to each.
template <class T, class Change>
void decode_run(float* target, const std::byte* codes, int count, Change change) {
  const auto step = [&](int column, const std::byte* source) {
    const Floats values = change(column, cpu::decode_floats<T>(source));
    std::memcpy(target + column, &values, sizeof values);
  };
  int column = 0;
  for (; column + lanes <= count; column += lanes, codes += bytes_of<T>(lanes)) step(column, codes);
  if (column < count) {
    std::byte padded[bytes_of<T>(lanes)] = {};
    std::memcpy(padded, codes, bytes_of<T>(count - column));
    step(column, padded);
  }
}

/// The inverse. It reads up to `together` floats past the run.
template <class T, class Change>
void encode_run(std::byte* target, const float* values, int count, Change change) {
  for (int column = 0; column < count; column += together, target += bytes_of<T>(together)) {
    const auto part = [&](int i) {
      return change(column + i * lanes, cpu::load_unaligned<Floats>(values + column + i * lanes));
    };
    const auto codes = cpu::encode<T>({part(0), part(1), part(2), part(3)});
    if (column + together <= count) {
      std::memcpy(target, &codes, sizeof codes);
    } else {
      const auto copy = codes;  // So that only this one needs an address.
      std::memcpy(target, &copy, bytes_of<T>(count - column));
    }
  }
}

/// Calls `visit(is_second, place, done, size)` for the parts of some columns that lie before and after `split`.
template <class Visit>
void for_each_side(int split, int first, int count, Visit visit) {
  const int before = std::clamp(split - first, 0, count);
  for (const bool is_second : {false, true}) {
    const int done = is_second ? before : 0;
    const int size = is_second ? count - before : before;
    if (size > 0) visit(is_second, first + done - (is_second ? split : 0), done, size);
  }
}

/// Up to `buffer_columns` of one row, from `first` on.
class Buffer {
 public:
  explicit Buffer(const Transfer& transfer) : t_(transfer) {}

  void select(int first) {
    first_ = first;
    count_ = std::min(buffer_columns, t_.width - first);
  }

  void clear() { std::fill_n(values_, count_, 0.0F); }

  [[gnu::noinline, gnu::flatten]] void load_values(int token, int kv_head) {
    for_each_tensor(token, kv_head, [&]<class T>(T* source, float* values, int size) {
      decode_run<T>(values, reinterpret_cast<const std::byte*>(source), size, unchanged);
    });
  }

  [[gnu::noinline, gnu::flatten]] void store_values(int token, int kv_head) {
    for_each_tensor(token, kv_head, [&]<class T>(T* target, const float* values, int size) {
      encode_run<T>(reinterpret_cast<std::byte*>(target), values, size, unchanged);
    });
  }

  template <class Format>
  [[gnu::flatten]] void encode(const cache::Row& row) const {
    using Code = Format::Code;
    if constexpr (Format::scaled) {
      const auto unscales = choose_scales<Format>(row.scales);
      encode_run<Code>(row.codes, values_, Format::coded_columns, [&](unsigned column, Floats values) {
        return cpu::apply(unscales.entries[column / Format::group], values);
      });
      encode_run<bf16>(row.rope, values_ + Format::coded_columns, Format::rope_columns, unchanged);
    } else {
      const auto change = [unscale = Unscale(t_.tensor_scale())](int /*column*/, Floats values) {
        if constexpr (Half<Code>) return values;
        const cpu::Integers magnitudes = std::bit_cast<cpu::Integers>(values) & 0x7fffffff;
        return magnitudes >= 0x7f800000 ? cpu::broadcast(plain_nan) : cpu::apply(unscale, values);  // Or it saturates.
      };
      for_each_pool<Code>(
          row, [&](std::byte* codes, int done, int size) { encode_run<Code>(codes, values_ + done, size, change); });
    }
  }

  template <class Format>
  [[gnu::flatten]] void decode(const cache::Row& row) {
    using Code = Format::Code;
    if constexpr (Format::scaled) {
      float scales[Format::groups];
      for (int group = 0; group < Format::groups; ++group) {
        scales[group] = cache::element<typename Format::Scale>(row.scales, group);
      }
      decode_run<Code>(values_, row.codes, Format::coded_columns,
                       [&](unsigned column, Floats values) { return values * scales[column / Format::group]; });
      decode_run<bf16>(values_ + Format::coded_columns, row.rope, Format::rope_columns, unchanged);
    } else {
      const auto change = [scale = t_.tensor_scale()](int /*column*/, Floats values) { return values * scale; };
      for_each_pool<Code>(row, [&](const std::byte* codes, int done, int size) {
        decode_run<Code>(values_ + done, codes, size, change);
      });
    }
  }

 private:
  // Calls `visit(elements, values, size)` for `latent` and then `rope`.
  template <class Visit>
  void for_each_tensor(int token, int kv_head, Visit visit) {
    with_float_type(t_.latent.dtype, [&]<class T>() {
      for_each_side(t_.split, first_, count_, [&](bool is_rope, int place, int done, int size) {
        visit((is_rope ? t_.rope : t_.latent).at<T>(token, kv_head) + place, values_ + done, size);
      });
    });
  }

  // Calls `visit(codes, done, size)` for `cache` and then `cache_rope`.
  template <class Code, class Visit>
  void for_each_pool(const cache::Row& row, Visit visit) const {
    for_each_side(t_.cache_split, first_, count_, [&](bool is_rope, int place, int done, int size) {
      visit((is_rope ? row.rope : row.codes) + place * sizeof(Code), done, size);
    });
  }

  // Of each group, and then zeros.
  template <class Format>
  [[nodiscard]] auto top_ranks() const {
    std::array<cpu::Words, cpu::panels_for(Format::groups) * lanes> tops{};
    for (int group = 0; group < Format::groups; ++group) {
      for (int column = 0; column < Format::group; column += lanes) {
        const cpu::Words ranks = rank_of(cpu::load_unaligned<cpu::Words>(values_ + group * Format::group + column));
        tops[group] = ranks > tops[group] ? ranks : tops[group];
      }
    }
    std::array<cpu::Words, cpu::panels_for(Format::groups)> ranks;
    for (size_t i = 0; i < ranks.size(); ++i) ranks[i] = cpu::greatest_of_each(&tops[i * lanes]);
    return std::bit_cast<std::array<uint32_t, tops.size()>>(ranks);
  }

  // Stores the scales, and zeros in their padding. The loops vectorize.
  template <class Format>
  auto choose_scales(std::byte* target) const {
    using Scale = Format::Scale;
    constexpr int padded = Format::scale_bytes / sizeof(Scale);
    const auto ranks = top_ranks<Format>();
    std::array<Scale, padded> scales;
#pragma GCC unroll 1
    for (int i = 0; i < padded; ++i) scales[i] = choose_scale<Format>(ranks[i]);
    std::memcpy(target, &scales, sizeof scales);
    std::fill(target + Format::groups * sizeof(Scale), target + sizeof scales, std::byte{});
    cpu::Changes<Unscale, padded> unscales;
    unscales.fill(padded, [&](int i) { return to_float(scales[i]); });
    return unscales;
  }

  const Transfer& t_;
  int first_ = 0;
  int count_ = 0;
  alignas(cpu::cache_line) float values_[buffer_columns + together] = {};
};

template <class Format>
void prefetch_row(const Transfer& transfer, const cache::Row& row) {
  const auto prefetch = [](const std::byte* start, size_t bytes) {
    const auto begin = reinterpret_cast<uintptr_t>(start);
    for (uintptr_t at = begin & -cpu::cache_line; at < begin + bytes; at += cpu::cache_line) cpu::prefetch(at);
  };
  if (!row) return;
  if constexpr (Format::scaled) {
    prefetch(row.codes, Format::row_bytes);
    if constexpr (Format::scales_in_block) prefetch(row.scales, 1);
  } else {
    prefetch(row.codes, size_t{Format::stride_bytes} * transfer.cache_split);
    prefetch(row.rope, size_t{Format::stride_bytes} * (transfer.width - transfer.cache_split));
  }
}

template <class Format>
void move_tokens(const Transfer& transfer, int first_token, int end_token) {
  constexpr int ahead = 2;  // Tokens.
  Buffer buffer(transfer);
  for (int token = first_token; token < end_token; ++token) {
    for (int kv_head = 0; kv_head < transfer.kv_heads; ++kv_head) {
      if (token + ahead < transfer.tokens)
        prefetch_row<Format>(transfer, transfer.row_of<Format>(token + ahead, kv_head));
      const cache::Row row = transfer.row_of<Format>(token, kv_head);
      for (int first = 0; first < transfer.width; first += buffer_columns) {
        buffer.select(first);
        if (transfer.gathers) {
          row ? buffer.decode<Format>(row) : buffer.clear();
          buffer.store_values(token, kv_head);
        } else if (row) {
          buffer.load_values(token, kv_head);
          buffer.encode<Format>(row);
        }
      }
    }
  }
}

void run_on_cpu(const Transfer& transfer, const Resources& /*resources*/) {
  constexpr int task_tokens = 32;
  with_format_of(transfer, [&]<class Format>() {
    if constexpr (Format::scaled) static_assert(Format::width <= buffer_columns);
    const double nanoseconds = 0.2 * transfer.tokens * transfer.kv_heads * transfer.width;
    parallel_for(ceil_div(transfer.tokens, task_tokens), nanoseconds, [&](int64_t task, int /*thread*/) {
      const int first = static_cast<int>(task) * task_tokens;
      move_tokens<Format>(transfer, first, std::min(first + task_tokens, transfer.tokens));
    });
  });
}

constexpr Kernel<Transfer> entry{.name = name_of(cpu::level), .device = DeviceKind::cpu, .run = run_on_cpu};

}  // namespace
}  // namespace tegula::mla::inline TEGULA_CPU_LEVEL

template <>
const tegula::Kernel<tegula::mla::Transfer>* tegula::cpu::kernel<tegula::mla::Transfer, tegula::cpu::level>() {
  return &mla::entry;
}
