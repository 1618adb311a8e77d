// How a loader warp brings its 16 keys of a quantized cache into a stage. Each way returns the bytes that TMA is to
// bring.
#pragma once

#include "mla/sm90/coded_layout.h"
#include "mla/sm90/key_rows.h"
#include "mla/sm90/swizzled_copies.h"

namespace tegula::mla::sm90::coded {

/// A warp's part of a stage.
struct Target {
  Cursor step;
  int top;
  bool paired;

  [[nodiscard]] TEGULA_DEVICE Barrier landed() const { return Control::landed(left)[step]; }
};

/// A warp's keys, in words. The box is as wide as a stage's pitch, so TMA pads each row with zeros.
template <int Pitch>
struct KeyBox {
  using Element = uint32_t;
  static constexpr int rows = warp_keys;
  static constexpr int columns = Pitch / sizeof(Element);
  static constexpr int panel_columns = columns;
  static constexpr int swizzle_bytes = 16;

  Shared base;

  TEGULA_HOST_DEVICE static constexpr int plain_offset(int /*row*/, int /*column*/) { return 0; }
};

/// For rows that are widened on their way to the tensor cores.
template <class Stages>
class PitchedSources {
  using Format = typename Stages::Format;
  using Staged = typename Stages::Staged;
  static constexpr int value_width = Stages::value_width;
  static constexpr int pitch = Stages::Keys::pitch;
  static constexpr uint16_t all_keys = 0xffff;

 public:
  explicit PitchedSources(const Problem& problem) {
    const View<4>& rows = problem.latent;
    const bool adjacent = Format::scaled || problem.rope_width == 0 ||
                          (problem.rope.data == rows.at<std::byte>() + value_width &&
                           std::ranges::equal(problem.rope.strides, rows.strides));
    joined_ = adjacent && problem.rope_width == rope_columns;
    const int bytes = Format::scaled ? Staged::bytes : value_width + (adjacent ? problem.rope_width : 0);
    const GlobalTensor<uint32_t, 4> words{rows.at<uint32_t>(),
                                          {problem.pages.count, problem.pages.size, problem.kv_heads, bytes / 4},
                                          {rows.strides[0] / 4, rows.strides[1] / 4, rows.strides[2] / 4, 1}};
    boxes_ = may_lie_in_boxes(problem) && adjacent && words.suits_tma();
    if (boxes_) cache_ = {words, 1};
  }

  [[nodiscard]] TEGULA_DEVICE bool has_boxes() const { return boxes_; }

  TEGULA_DEVICE void prefetch_descriptors() const {
    if (boxes_) cache_.prefetch_descriptor();
  }

  [[nodiscard]] TEGULA_DEVICE int copy(const Target& to, const Corner& at) const {
    if (fetches_boxes(to.paired, to.top) && elect_lane())
      fetch_box(KeyBox<pitch>{Stages::keys(to.step).at(to.top, 0)}, cache_, at, 0, to.landed(), to.paired, Reuse::none);
    return warp_keys * pitch;
  }

  /// Keys without a row become zeros, or in a lost tile, NaN.
  [[nodiscard]] TEGULA_DEVICE int copy(const Problem& problem, const Target& to, const KeyRows<Format>& rows) const {
    const uint16_t found = rows.found();
    if (to.paired) {
      fetch<true>(problem, to, rows, found);
    } else {
      fetch<false>(problem, to, rows, found);
    }
    if (found != all_keys) fill(to, all_keys ^ found, rows.lost() ? ~uint32_t{0} : 0);
    return count_bits(found) * Staged::bytes;
  }

 private:
  /// Whether one copy takes a whole row.
  [[nodiscard]] TEGULA_HOST_DEVICE bool joined() const { return Format::scaled || joined_; }

  /// In a pair, each block fetches half of the rows for both.
  template <bool Paired>
  TEGULA_DEVICE void fetch(const Problem& problem, const Target& to, const KeyRows<Format>& rows,
                           uint16_t found) const {
    constexpr int share = Paired ? warp_keys / 2 : warp_keys;
    const int first = Paired ? cluster_rank() * share : 0;
    const auto copy = [&](int key, int column, const std::byte* source, int bytes) {
      const Shared target = Stages::keys(to.step).at(to.top + key, column);
      if constexpr (Paired) {
        bulk_multicast(target, source, bytes, to.landed(), 0b11, Reuse::none);
      } else {
        bulk_load(target, source, bytes, to.landed(), Reuse::none);
      }
    };
    const cache::Row& row = rows.row();

    // One lane starts a few copies in a row with far fewer instructions than as many lanes, which must take turns.
    if (found == all_keys && joined()) {
      constexpr int batch = 8;
      TEGULA_NO_UNROLL
      for (int key = first; key < first + share; key += batch) {
        const std::byte* sources[batch];
        TEGULA_UNROLL
        for (int i = 0; i < batch; ++i) sources[i] = shuffle_pointer(row.codes, rows.first_lane() + key + i);
        if (elect_lane()) {
          TEGULA_UNROLL
          for (int i = 0; i < batch; ++i) copy(key + i, 0, sources[i], Staged::bytes);
        }
      }
      return;
    }

    const int key = afresh(lane_index()) - rows.first_lane();
    if (row && key >= first && key < first + share) {
      copy(key, 0, row.codes, joined() ? Staged::bytes : value_width);
      if (joined()) return;
      const int rope_width = problem.rope_width;
      if (rope_width > 0) copy(key, value_width, row.rope, rope_width);
      // Past the RoPE part, any finite codes do: their queries are zeros.
      if (rope_width < rope_columns) copy(key, value_width + rope_width, row.codes, rope_columns - rope_width);
    }
  }

  TEGULA_DEVICE static void fill(const Target& to, uint64_t keys, uint32_t word) {
    const int lane = afresh(lane_index());
    TEGULA_NO_UNROLL
    for (; keys != 0; keys &= keys - 1) {
      TEGULA_UNROLL
      for (int byte = 0; byte < pitch; byte += 16 * warp_size) {
        const int own = byte + 16 * lane;
        if (own < pitch)
          store_shared(Stages::keys(to.step).at(to.top + lowest_bit(keys), own),
                       Vector<uint32_t, 4>{{word, word, word, word}});
      }
    }
    fence_shared_for_async();  // TMA writes here next.
  }

  TmaView<KeyBox<pitch>, 4> cache_ = {};
  bool boxes_;
  bool joined_;
};

/// For e4m3 rows that meet e4m3 queries as they are.
template <class Stages>
class SwizzledSources {
 public:
  explicit SwizzledSources(const Problem& problem) : boxes_(may_lie_in_boxes(problem)) {
    if (boxes_) cache_ = Parts<e4m3>::of_cache(problem).source(1);
  }

  [[nodiscard]] TEGULA_DEVICE bool has_boxes() const { return boxes_; }

  TEGULA_DEVICE void prefetch_descriptors() const {
    if (!boxes_) return;
    cache_.latent.prefetch_descriptor();
    cache_.rope.prefetch_descriptor();
  }

  [[nodiscard]] TEGULA_DEVICE int copy(const Target& to, const Corner& at) const {
    if (fetches_boxes(to.paired, to.top) && elect_lane()) {
      fetch_box(latent_rows(to), cache_.latent, at, 0, to.landed(), to.paired, Reuse::none);
      fetch_box(rope_rows(to), cache_.rope, at, cache_.rope_column, to.landed(), to.paired, Reuse::none);
    }
    return warp_keys * Stages::Staged::bytes;
  }

  [[nodiscard]] TEGULA_DEVICE static int copy(const Problem& problem, const Target& to,
                                              const KeyRows<cache::E4m3>& rows) {
    if (rows.lost()) {
      fill_with_nan(latent_rows(to));
      fill_with_nan(rope_rows(to));
      return 0;
    }
    const Gather<e4m3> latent(rows.row().codes, rows.first_lane());
    const Gather<e4m3, 2> rope(rows.row().rope, rows.first_lane());
    latent.copy(latent_rows(to));
    rope.copy(rope_rows(to), 0, problem.rope_width);
    to.landed().include_copies();
    return 0;
  }

 private:
  TEGULA_DEVICE static auto latent_rows(const Target& to) { return rows_from(Stages::keys(to.step), to.top); }
  TEGULA_DEVICE static auto rope_rows(const Target& to) { return rows_from(Stages::rope_keys(to.step), to.top); }

  Source<e4m3> cache_ = {};
  bool boxes_;
};

template <class Stages>
using Sources = std::conditional_t<Stages::fp8_queries, SwizzledSources<Stages>, PitchedSources<Stages>>;

}  // namespace tegula::mla::sm90::coded
