// How the score group brings a piece's queries into shared memory, for a quantized cache.
#pragma once

#include "mla/sm90/coded_layout.h"

namespace tegula::mla::sm90::coded {

/// Eight lanes take a row, eight columns of each chunk a lane.
///
/// Codes widen to float16 most cheaply, so 16-bit queries become float16 too, in the order of the widened codes. Each
/// row is first multiplied by the power of two that brings its largest element to 2^14, which loses nothing above 2^-28
/// of that.
template <class Loop>
class QueryLoader {
  using Staged = typename Loop::Staged;
  using Element = std::conditional_t<Loop::fp8_queries, e4m3, uint16_t>;
  static constexpr int run = 8;
  static constexpr int row_lanes = chunk_columns / run;
  static constexpr int pass_rows = warpgroup_size / row_lanes;
  static constexpr int chunks = Staged::width / chunk_columns;
  using Run = Vector<uint32_t, run * sizeof(Element) / 4>;
  using Runs = std::array<Run, chunks>;

 public:
  TEGULA_DEVICE QueryLoader(const Split& split, const Piece& piece)
      : split_(split), piece_(piece), thread_(afresh(group_thread())) {}

  /// The group's products of the piece before are over, and a barrier has followed them.
  TEGULA_DEVICE void load(float score_scale) const {
    constexpr int together = std::min(Loop::rows / pass_rows, Loop::fp8_queries ? 4 : Loop::heavy ? 2 : 1);
    TEGULA_NO_UNROLL
    for (int row = static_cast<int>(thread_ / row_lanes); row < Loop::rows; row += together * pass_rows) {
      Runs runs[together];
      TEGULA_UNROLL
      for (int i = 0; i < together; ++i) runs[i] = read(row + i * pass_rows);
      TEGULA_UNROLL
      for (int i = 0; i < together; ++i) {
        if constexpr (Loop::fp8_queries) {
          copy(runs[i], row + i * pass_rows);
        } else if (split_.problem.q_latent.dtype == DType::bf16) {
          convert<bf16>(runs[i], row + i * pass_rows, score_scale);
        } else {
          convert<f16>(runs[i], row + i * pass_rows, score_scale);
        }
      }
    }
    fence_shared_for_async();
    sync_group(score_group);
  }

 private:
  [[nodiscard]] TEGULA_DEVICE int start() const { return static_cast<int>(thread_ % row_lanes * run); }

  [[nodiscard]] TEGULA_DEVICE Runs read(int row) const {
    const Problem& problem = split_.problem;
    Runs runs = {};
    if (row >= piece_.rows) return runs;
    const auto [request, query, head] = split_.place(piece_, row);
    const auto* latent = reinterpret_cast<const Run*>(problem.q_latent.at<Element>(request, query, head) + start());
    TEGULA_UNROLL
    for (int chunk = 0; chunk < value_width / chunk_columns; ++chunk)
      runs[chunk] = load_global(latent + chunk * row_lanes);
    if (Staged::width > value_width && problem.rope_width > 0)
      runs.back() =
          load_global(reinterpret_cast<const Run*>(problem.q_rope.at<Element>(request, query, head) + start()));
    return runs;
  }

  TEGULA_DEVICE void copy(const Runs& runs, int row) const {
    TEGULA_UNROLL
    for (int chunk = 0; chunk < chunks; ++chunk)
      store_shared(Loop::queries().at(row, chunk * chunk_columns + start()), runs[chunk]);
  }

  template <class T>
  TEGULA_DEVICE void convert(const Runs& runs, int row, float score_scale) const {
    int log2 = 0;
    if constexpr (std::same_as<T, bf16>) {
      uint32_t peaks = 0;
      TEGULA_UNROLL
      for (const Run& words : runs) {
        TEGULA_UNROLL
        for (const uint32_t word : words.values) peaks = larger_magnitudes(peaks, word);
      }
      log2 = within(14 - reduce_lanes<row_lanes - 1>(peak_exponent(peaks), Max{}), -120, 100);
    }
    const float factor = exact_power_of_two(log2);
    if (start() == 0) Loop::query_scales().store(row, score_scale * exact_power_of_two(-log2));

    const auto element = [&](int chunk, int index) {
      const FloatPair pair = unpack<T>(runs[chunk][index / 2]);
      return (index % 2 == 0 ? pair.first : pair.second) * factor;
    };
    using Codes = RowCodes<typename Loop::Code, tile_keys, chunk_columns, warpgroup_warps>;
    Codes::for_each_place(start(), [&](int place, int first, int second) {
      const Shared target = Loop::queries().at(row, place);
      TEGULA_UNROLL
      for (int chunk = 0; chunk < Loop::chunks; ++chunk) {
        store_shared(target + chunk * Loop::Queries::panel_stride,
                     pack<f16>(element(chunk, first), element(chunk, second)));
      }
    });

    constexpr int terms = std::min(Loop::rope_terms, std::same_as<T, f16> ? 2 : 1);
    Run rope = {};
    TEGULA_UNROLL
    for (int term = 0; term < terms; ++term) {
      TEGULA_UNROLL
      for (int i = 0; i < run / 2; ++i) {
        const FloatPair taken = unpack<bf16>(rope[i]);
        rope[i] = pack<bf16>(element(chunks - 1, 2 * i) - taken.first, element(chunks - 1, 2 * i + 1) - taken.second);
      }
      store_shared(Loop::rope_queries(term).at(row, start()), rope);
    }
  }

  const Split& split_;
  const Piece& piece_;
  unsigned thread_;
};

}  // namespace tegula::mla::sm90::coded
