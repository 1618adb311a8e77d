// How the score group brings a piece's queries into shared memory, for a quantized cache.
#pragma once

#include "mla/sm90/coded_layout.h"

namespace tegula::mla::sm90::coded {

/// Rows are copied to their places as they are, and converted there. A lane takes 16 bytes of each chunk of a row.
///
/// Codes widen to float16 most cheaply, so 16-bit queries become float16 too, in the order of the widened codes. Each
/// row is first multiplied by the power of two that brings its largest element to 2^14, which loses nothing above 2^-28
/// of that.
template <class Loop>
class QueryLoader {
  using Staged = typename Loop::Staged;
  using Element = typename Loop::Queries::Element;
  static constexpr int run = 16 / sizeof(Element);
  static constexpr int row_lanes = chunk_columns / run;
  static constexpr int pass_rows = warpgroup_size / row_lanes;
  static constexpr int passes = ceil_div(Loop::rows, pass_rows);
  static constexpr int chunks = Staged::width / chunk_columns;  ///< The first RoPE term follows the coded ones.
  using Run = Vector<uint32_t, 4>;
  static_assert(passes * pass_rows <= Loop::max_rows);

 public:
  TEGULA_DEVICE explicit QueryLoader(const Split& split) : split_(split), thread_(afresh(group_thread())) {}

  /// The group's products of the piece before are over, and a barrier has followed them.
  TEGULA_DEVICE void start(const Piece& piece) const {
    const Problem& problem = split_.problem;

    // The lanes of a row look up one pass each.
    const int own_row = row(static_cast<int>(thread_ % passes));
    const auto [request, query, head] = split_.place(piece, own_row < piece.rows ? own_row : -piece.first_row);
    const auto* own_latent = problem.q_latent.at<Element>(request, query, head);
    const auto* own_rope = problem.q_rope.at<Element>(request, query, head);
    TEGULA_NO_UNROLL
    for (int pass = 0; pass < passes; ++pass) {
      const int lane = (lane_index() & -passes) + pass;
      const Element* latent = shuffle_pointer(own_latent, lane) + column();
      const Element* rope = shuffle_pointer(own_rope, lane) + column();
      const int bytes = row(pass) < piece.rows ? 16 : 0;
      TEGULA_UNROLL
      for (int chunk = 0; chunk < Loop::value_width / chunk_columns; ++chunk)
        copy_async<16>(place(row(pass), column(), chunk), latent + chunk * chunk_columns, bytes);
      if constexpr (Staged::width > Loop::value_width) {
        const bool has_rope = column() < problem.rope_width;
        copy_async<16>(place(row(pass), column(), chunks - 1), has_rope ? rope : latent, has_rope ? bytes : 0);
      }
      commit_copies();
    }
  }

  TEGULA_DEVICE void finish(float score_scale) const {
    if constexpr (Loop::fp8_queries) {
      wait_copies();
    } else {
      TEGULA_NO_UNROLL
      for (int pass = 0; pass < passes; ++pass) {
        wait_copies<passes - 1>();
        commit_copies();
        if (split_.problem.q_latent.dtype == DType::bf16) {
          convert<bf16>(row(pass), score_scale);
        } else {
          convert<f16>(row(pass), score_scale);
        }
      }
    }
    fence_shared_for_async();
    sync_group(score_group);
  }

 private:
  [[nodiscard]] TEGULA_DEVICE int row(int pass) const {
    return static_cast<int>(thread_ / row_lanes) + pass * pass_rows;
  }
  [[nodiscard]] TEGULA_DEVICE int column() const { return static_cast<int>(thread_ % row_lanes * run); }

  TEGULA_DEVICE static Shared place(int row, int column, int chunk) {
    return Loop::queries().at(row, column) + chunk * Loop::Queries::panel_stride;
  }

  template <class T>
  TEGULA_DEVICE void convert(int row, float score_scale) const {
    Run runs[chunks];
    TEGULA_UNROLL
    for (int chunk = 0; chunk < chunks; ++chunk) runs[chunk] = load_shared<Run>(place(row, column(), chunk));
    sync_warp();
    int log2 = 0;
    if constexpr (std::same_as<T, bf16>) log2 = normalize(runs);
    if (column() == 0) Loop::query_scales().store(row, score_scale * exact_power_of_two(-log2));

    const auto element = [&](int chunk, int index) {
      const FloatPair pair = unpack<T>(runs[chunk][index / 2]);
      return index % 2 == 0 ? pair.first : pair.second;
    };
    using Codes = RowCodes<typename Loop::Code, tile_keys, chunk_columns, warpgroup_warps>;
    Codes::for_each_place(column(), [&](int target, auto member) {
      TEGULA_UNROLL
      for (int chunk = 0; chunk < Loop::chunks; ++chunk) {
        Vector<uint32_t, Codes::place_run / 2> pairs;
        TEGULA_UNROLL
        for (int i = 0; i < Codes::place_run; i += 2)
          pairs[i / 2] = pack<f16>(element(chunk, member(i)), element(chunk, member(i + 1)));
        store_shared(place(row, target, chunk), pairs);
      }
    });

    if constexpr (Loop::rope_terms > 0 && std::same_as<T, bf16>) {
      store_shared(place(row, column(), chunks - 1), runs[chunks - 1]);
    } else {
      Run rope = {};
      TEGULA_UNROLL
      for (int term = 0; term < Loop::rope_terms; ++term) {
        TEGULA_UNROLL
        for (int i = 0; i < run / 2; ++i) {
          const FloatPair taken = unpack<bf16>(rope[i]);
          rope[i] = pack<bf16>(element(chunks - 1, 2 * i) - taken.first, element(chunks - 1, 2 * i + 1) - taken.second);
        }
        store_shared(place(row, column(), chunks - 1 + term), rope);
      }
    }
  }

  /// Multiplies a row of bfloat16 by its power of two, and returns the exponent.
  TEGULA_DEVICE static int normalize(Run (&runs)[chunks]) {
    Run peaks = {};
    TEGULA_UNROLL
    for (int i = 0; i < chunks * 4; ++i) peaks[i % 4] = larger_magnitudes(peaks[i % 4], runs[i / 4][i % 4]);
    const uint32_t peak =
        larger_magnitudes(larger_magnitudes(peaks[0], peaks[1]), larger_magnitudes(peaks[2], peaks[3]));
    const int log2 = within(14 - reduce_lanes<row_lanes - 1>(peak_exponent(peak), Max{}), -120, 100);
    TEGULA_UNROLL
    for (int i = 0; i < chunks * 4; ++i)
      runs[i / 4][i % 4] = combine_pairs<'*', bf16>(runs[i / 4][i % 4], power_of_two_pair(log2));
    return log2;
  }

  const Split& split_;
  unsigned thread_;
};

}  // namespace tegula::mla::sm90::coded
