// A block of keys as the operands of both products, whatever the cache's format and wherever its rows lie.
//
// A key is a pointer to its words. They are the cache's own where it holds them as words already, and otherwise its
// codes, decoded exactly. Scales stay apart from their codes, and multiply the sums and the weights of each group.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/codes.h"
#include "cpu/multiply.h"
#include "mla/problem.h"

namespace tegula::mla::inline TEGULA_CPU_LEVEL {

using cpu::Arena;
using cpu::Floats;
using cpu::lanes;
using cpu::Matrix;
using cpu::words_for;

constexpr int block_keys = 128;

/// The values are padded to whole tiles.
inline int padded_value_width(const Problem& p) { return round_up(p.value_width, cpu::wide_panels * lanes); }

/// [key, column], as a right operand: its words run down the keys.
template <class Word>
struct KeyMatrix {
  const std::byte* const* rows;

  /// Pairs are made as they are read, for an even `first_panel`. That is cheap only within pieces of 16 bytes, so it
  /// leaves the columns of each two panels out of order.
  [[nodiscard, gnu::always_inline]] auto vectors(int k, int first_panel) const {
    constexpr int together = cpu::values_in<Word>;
    return [keys = rows + k * together, offset = first_panel / together * sizeof(Floats)](ptrdiff_t step, int panel) {
      if constexpr (together == 1) {
        return cpu::load_unaligned<Floats>(keys[step] + offset + panel * sizeof(Floats));
      } else {
        const size_t place = offset + panel / 2 * sizeof(Floats);
        const auto upper = cpu::load_unaligned<cpu::Vector<uint16_t, 2 * lanes>>(keys[2 * step] + place);
        const auto lower = cpu::load_unaligned<cpu::Vector<uint16_t, 2 * lanes>>(keys[2 * step + 1] + place);
        return std::bit_cast<cpu::Words>(panel % 2 == 0 ? cpu::interleave<0, 16>(upper, lower)
                                                        : cpu::interleave<1, 16>(upper, lower));
      }
    };
  }

  /// Puts the columns of a product's first two panels in order.
  [[gnu::always_inline]] static void reorder(Floats& first, Floats& second) {
    if constexpr (cpu::values_in<Word> == 2) {
      const Floats lower = cpu::shuffle(first, second, [](int i) { return i / 8 * 4 + i % 4 + i / 4 % 2 * lanes; });
      second = cpu::shuffle(first, second, [](int i) { return i / 8 * 4 + i % 4 + i / 4 % 2 * lanes + lanes / 2; });
      first = lower;
    }
  }
};

template <class Word>
class Keys {
 public:
  Keys(Arena& arena, const Problem& problem)
      : p_(problem),
        latent_words_(words_for<Word>(padded_value_width(problem))),
        row_vectors_((cpu::panels_for(latent_words_) + cpu::panels_for(words_for<Word>(problem.rope_width))) | 1),
        group_words_(with_format([&]<class Format>() {
          if constexpr (Format::scaled) return words_for<Word>(Format::group);
          return latent_words_;
        })),
        decoded_(arena.take<cpu::Vector<Word>>(size_t{1} * (block_keys + 1) * row_vectors_)),
        scales_(arena.take<float>(size_t{1} * groups() * block_keys)) {}

  /// The value's columns fall into groups, each with one scale for a key.
  [[nodiscard]] int groups() const { return latent_words_ / group_words_; }
  [[nodiscard]] int group_words() const { return group_words_; }
  [[nodiscard]] const float* scales(int group) const { return scales_ + ptrdiff_t{group} * block_keys; }

  [[nodiscard]] KeyMatrix<Word> latent() const { return {latent_}; }
  [[nodiscard]] const std::byte* const* rope() const { return rope_; }
  [[nodiscard]] cpu::Prefetcher* prefetcher() { return &prefetcher_; }

  /// Comes before all other use of the scratch memory.
  void clear() const {
    std::fill_n(zeros(), row_vectors_, cpu::Vector<Word>{});
    std::fill_n(scales_, groups() * block_keys, 1.0F);
  }

  /// Names the keys that `next` goes on with. The current block stays as it is.
  void start(const Request& request, int kv_head, int first_key, int end_key) {
    request_ = request;
    kv_head_ = kv_head;
    next_key_ = first_key;
    end_key_ = end_key;
    with_format([&]<class Format>() { find_upcoming<Format>(); });
  }

  [[nodiscard]] bool has_next() const { return upcoming_count_ > 0; }

  /// Moves to the next block, and gives its size. Ignored keys are left out. Rows of zeros fill it.
  int next() {
    const int count = upcoming_count_;
    with_format([&]<class Format>() {
      for (int key = 0; key < count; ++key) read<Format>(key, upcoming_[key]);
      find_upcoming<Format>();
    });
    std::fill(latent_ + count, latent_ + block_keys, reinterpret_cast<const std::byte*>(zeros()));
    std::fill(rope_ + count, rope_ + block_keys, reinterpret_cast<const std::byte*>(zeros()));
    return count;
  }

 private:
  template <class Body>
  auto with_format(Body body) const {
    if constexpr (std::same_as<Word, float>) {
      if (p_.format == CacheFormat::plain && p_.out.dtype == DType::f16)
        return body.template operator()<cache::Uniform<f16>>();
    }
    return with_cache_format(p_.format, body);
  }

  [[nodiscard]] cpu::Vector<Word>* zeros() const { return decoded_ + ptrdiff_t{block_keys} * row_vectors_; }

  template <class Format>
  void find_upcoming() {
    prefetcher_.clear();
    int count = 0;
    for (; count < block_keys && next_key_ < end_key_; ++next_key_) {
      const Slot slot = p_.slot_of(request_, next_key_);
      if (slot.page == no_page) continue;
      const auto [codes, rope, scales] = p_.row_at<Format>(slot, kv_head_);
      cache::Row& row = upcoming_[count++];
      row.codes = codes;  // A copy of the whole struct would wait for its fields' stores.
      row.rope = rope;
      row.scales = scales;
      if constexpr (Format::scaled) {
        prefetcher_.add({row.codes, Format::row_bytes});
        if constexpr (Format::scales_in_block) __builtin_prefetch(row.scales, 0, 2);
      } else {
        prefetcher_.add({row.codes, size_t{1} * p_.value_width * Format::stride_bytes});
        prefetcher_.add({row.rope, size_t{1} * p_.rope_width * Format::stride_bytes});
      }
    }
    upcoming_count_ = count;
    prefetcher_.touch_pages();
  }

  template <class Format>
  [[gnu::always_inline]] void read(int key, const cache::Row& row) {
    using Code = Format::Code;
    constexpr int vector_columns = lanes * cpu::values_in<Word>;
    if constexpr (std::same_as<Word, cpu::Pair> && std::same_as<Code, bf16>) {
      if (p_.value_width % vector_columns == 0 && p_.rope_width % 8 == 0) {  // The scores take up to 4 words at once.
        latent_[key] = row.codes;
        rope_[key] = row.rope;
        return;
      }
    }
    cpu::Vector<Word>* latent = decoded_ + ptrdiff_t{key} * row_vectors_;
    cpu::Vector<Word>* rope = latent + latent_words_ / lanes;
    latent_[key] = reinterpret_cast<const std::byte*>(latent);
    rope_[key] = reinterpret_cast<const std::byte*>(rope);
    if constexpr (Format::scaled) {
      cpu::decode<Word, Code>(latent, row.codes, Format::coded_columns);
      cpu::decode<Word, bf16>(latent + Format::coded_columns / vector_columns, row.rope, Format::rope_columns);
      for (int group = 0; group < Format::groups; ++group) {
        scales_[group * block_keys + key] = cache::element<typename Format::Scale>(row.scales, group);
      }
    } else {
      std::fill(latent + ceil_div(p_.value_width, vector_columns), rope, cpu::Vector<Word>{});
      cpu::decode<Word, Code>(latent, row.codes, p_.value_width);
      cpu::decode<Word, Code>(rope, row.rope, p_.rope_width);
    }
  }

  const Problem& p_;
  int latent_words_;
  int row_vectors_;  ///< Odd, so that the rows do not compete for a few sets of a cache.
  int group_words_;
  cpu::Vector<Word>* decoded_;  ///< [key, vector], then a row of zeros.
  float* scales_;               ///< [group, key]

  Request request_{};
  int kv_head_ = 0;
  int next_key_ = 0;
  int end_key_ = 0;
  int upcoming_count_ = 0;
  cache::Row upcoming_[block_keys];
  const std::byte* latent_[block_keys] = {};
  const std::byte* rope_[block_keys] = {};
  cpu::Prefetcher prefetcher_;
};

}  // namespace tegula::mla::inline TEGULA_CPU_LEVEL
