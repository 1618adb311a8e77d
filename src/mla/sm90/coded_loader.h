// Fills the stages from a quantized cache. Each warp owns 16 keys of a stage. It takes them as one TMA box where they
// lie in one page, and otherwise row by row.
#pragma once

#include "mla/sm90/coded_copies.h"

namespace tegula::mla::sm90::coded {

template <class Stages>
class Loader {
  using Format = typename Stages::Format;
  using Staged = typename Stages::Staged;

 public:
  static constexpr int prefetched_together = 2;

  /// More would only delay the first tile of a short list, or of a loop that is bound by arithmetic.
  [[nodiscard]] TEGULA_DEVICE int rehearsed_tiles() const {
    return problem_.sparse || split_.own_team.block_rows > light_rows ? 2 : 4;
  }

  TEGULA_DEVICE Loader(const Split& split, const Sources<Stages>& sources)
      : split_(split),
        problem_(split.problem),
        sources_(sources),
        top_(uniform(group_thread() / warp_size) * warp_keys) {}

  TEGULA_DEVICE void prefetch_queries(const Piece& piece) const {
    constexpr int size = Stages::fp8_queries ? 1 : 2;
    const int row = group_thread() / 2;
    if (row >= piece.rows) return;
    const auto [request, query, head] = split_.place(piece, row);
    const auto* start = static_cast<std::byte*>(problem_.q_latent.data);
    start += problem_.q_latent.offset(request, query, head) * size;
    TEGULA_UNROLL
    for (int line = 0; line < Stages::value_width * size; line += 256)
      prefetch_global(start + line + group_thread() % 2 * 128);
    if (problem_.rope_width == 0) return;
    prefetch_global(static_cast<std::byte*>(problem_.q_rope.data) +
                    problem_.q_rope.offset(request, query, head) * size);
  }

  TEGULA_DEVICE void prefetch_keys(const Piece& piece, int tile, int tiles) const {
    KeyRows<Format> rows(problem_, piece, tile * tile_keys + top_, tiles, true);
    rows.next_tile();
    if (!rows.row()) return;
    constexpr int bytes = Format::scaled ? Staged::bytes : Stages::value_width;
    TEGULA_UNROLL
    for (int line = 0; line < bytes + 112; line += 128) prefetch_global(rows.row().codes + smaller(line, bytes - 1));
    if (Staged::scales_apart) prefetch_global(rows.row().scales);
    if (!Format::scaled && problem_.rope_width > 0) prefetch_global(rows.row().rope);
  }

  TEGULA_DEVICE void load(const Piece& piece, Cursor /*record*/, int next_request) {
    const bool paired = split_.team(piece.of_prefix != 0).paired;
    walk_keys<Format>(
        problem_, piece, top_, sources_.has_boxes(),
        [&] {
          if (steps_ > 0) prefetch_queries(piece);
        },
        [&](const Corner& corner) { load_box(corner, paired); },
        [&](const KeyRows<Format>& rows) { load_rows(rows, paired); },
        next_request < problem_.requests() && !problem_.ragged() ? 4 : 0,
        [&] { prefetch_next_queries(piece, next_request); });
  }

  /// Waits for the last step's release, which is the last that the other block of a pair does to this one.
  TEGULA_DEVICE void drain() const { Control::released(left).wait(before(at_, Stages::stages)); }

 private:
  /// Blocks end their pieces at about the same time, and would then all wait for HBM. The next piece most likely has
  /// the same rows of the next request.
  TEGULA_DEVICE void prefetch_next_queries(Piece piece, int request) const {
    piece.request = problem_.request(request);
    prefetch_queries(piece);
  }

  TEGULA_DEVICE void load_box(const Corner& at, bool paired) {
    const std::byte* scales = nullptr;
    if (Staged::scales_apart && at.i < problem_.pages.count)
      scales = problem_.row_at<Format>({at.i, at.j + lane_index() % warp_keys, 0}, at.k).scales;
    wait_for_stage();
    end_step(scales, lane_index() < warp_keys, sources_.copy({at_, top_, paired}, at));
  }

  TEGULA_DEVICE void load_rows(const KeyRows<Format>& rows, bool paired) {
    wait_for_stage();
    const int bytes = sources_.copy(problem_, {at_, top_, paired}, rows);
    if (problem_.sparse) Control::mark_present(at_, rows.found());
    end_step(rows.row().scales, rows.holds_key(), bytes);
  }

  TEGULA_DEVICE void wait_for_stage() const {
    if (steps_ < Stages::stages) return;
    Control::released(left).wait_previous_turn(at_);
    fence_shared_for_async();  // Ordinary loads have read what TMA overwrites.
  }

  /// Half of the lanes hold a key each, and give its scales, or null for zeros.
  TEGULA_DEVICE void end_step(const std::byte* scales, bool holds_key, int bytes) {
    const Barrier landed = Control::landed(left)[at_];
    if constexpr (Staged::scales_apart) {
      if (holds_key) {
        copy_async<Staged::scale_bytes, 64>(Stages::scales(at_, top_ + lane_index() % warp_keys),
                                            scales != nullptr ? scales : problem_.q_latent.data,
                                            scales != nullptr ? Staged::scale_bytes : 0);
      }
      landed.include_copies();
    }
    Control::hand_over(landed, bytes);
    at_.advance(Stages::stages);
    ++steps_;
  }

  const Split& split_;
  const Problem& problem_;
  const Sources<Stages>& sources_;
  int top_;  ///< This warp's first row.
  Cursor at_;
  int steps_ = 0;
};

}  // namespace tegula::mla::sm90::coded
