// Fills the stages from a quantized cache. Each warp owns 16 keys of a stage, and a lane starts a bulk copy for each.
// In a pair, each block fetches half of them for both.
#pragma once

#include "mla/sm90/coded_layout.h"

namespace tegula::mla::sm90::coded {

/// Bulk copies need no descriptors.
struct Sources {
  bool joined;  ///< Whether one copy takes a whole row.

  TEGULA_DEVICE static void prefetch_descriptors() {}
};

template <class Stages>
class Loader {
  using Format = typename Stages::Format;
  using Staged = typename Stages::Staged;
  static constexpr int pitch = Stages::Keys::pitch;
  static constexpr uint64_t all_keys = (1U << warp_keys) - 1;

 public:
  TEGULA_DEVICE static int rehearsed_tiles() { return 4; }

  TEGULA_DEVICE Loader(const Split& split, const Sources& sources)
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
    for (int line = 0; line < value_width * size; line += 256) prefetch_global(start + line + group_thread() % 2 * 128);
    if (problem_.rope_width == 0) return;
    prefetch_global(static_cast<std::byte*>(problem_.q_rope.data) +
                    problem_.q_rope.offset(request, query, head) * size);
  }

  TEGULA_DEVICE void prefetch_keys(const Piece& piece, int tile) const {
    const int key = tile * tile_keys + top_ + lane_index();
    const cache::Row row = find(piece, key, entry_of(piece, key));
    if (row) prefetch_bytes(row.codes, joined() ? Staged::bytes : value_width);
  }

  TEGULA_DEVICE void load(const Piece& piece, Cursor /*record*/) {
    const bool paired = split_.team(piece.of_prefix != 0).paired;
    int key = piece.first_tile * tile_keys + top_ + lane_index();
    int entry = entry_of(piece, key);
    prefetch_queries(piece);
    TEGULA_NO_UNROLL
    for (int tiles = piece.tiles; tiles > 0; --tiles, key += tile_keys) {
      const cache::Row row = find(piece, key, entry);
      if (tiles > 1) entry = entry_of(piece, key + tile_keys);
      const bool lost = !problem_.sparse && (piece.request.broken || (owns(piece, key) && !row));
      load_step(row, ballot(lost) != 0, paired);
      at_.advance(Stages::stages);
    }
  }

  /// Waits for the last step's release, which is the last that the other block of a pair does to this one.
  TEGULA_DEVICE void drain() const { Control::released(left).wait(before(at_, Stages::stages)); }

 private:
  TEGULA_DEVICE static bool owns(const Piece& piece, int key) {
    return lane_index() < warp_keys && key < piece.request.length;
  }

  [[nodiscard]] TEGULA_DEVICE int entry_of(const Piece& piece, int key) const {
    return owns(piece, key) ? problem_.load_entry(piece.request, key) : 0;
  }

  [[nodiscard]] TEGULA_DEVICE cache::Row find(const Piece& piece, int key, int entry) const {
    Slot slot = problem_.slot_from(entry, piece.request, key);
    if (!owns(piece, key)) slot.page = no_page;
    return problem_.row_at<Format>(slot, piece.kv_head);
  }

  [[nodiscard]] TEGULA_DEVICE bool joined() const { return Format::scaled || sources_.joined; }

  /// Keys without a row become zeros, or with `lost`, NaN.
  TEGULA_DEVICE void load_step(const cache::Row& row, bool lost, bool paired) const {
    const uint64_t found = ballot(static_cast<bool>(row));
    const Shared own = Stages::keys(at_).at(top_ + lane_index(), 0);
    const Barrier landed = Control::landed(left)[at_];
    const auto fetch = [&](int offset, const std::byte* source, int bytes) {
      if (paired) {
        bulk_multicast(own + offset, source, bytes, landed, 0b11, Reuse::none);
      } else {
        bulk_load(own + offset, source, bytes, landed, Reuse::none);
      }
    };
    const int share = paired ? warp_keys / 2 : warp_keys;
    const bool fetches = row && (!paired || lane_index() / (warp_keys / 2) == cluster_rank());
    const int rows = lie_together(row) ? share : 1;

    Control::released(left).wait_previous_turn(at_);
    if (fetches && (lane_index() & (rows - 1)) == 0) {
      fetch(0, row.codes, joined() ? rows * Staged::bytes : value_width);
      // Without a RoPE part, any finite codes do: their queries are zeros.
      if (!joined()) fetch(value_width, problem_.rope_width > 0 ? row.rope : row.codes, rope_columns);
    }
    if constexpr (Staged::scales_apart) {
      if (row) copy_async<Format::scale_bytes, 64>(own + Staged::scales_at, row.scales);
      landed.include_copies();
    }
    if (problem_.sparse) Control::mark_present(at_, static_cast<bool>(row));
    if (found != all_keys) fill(all_keys & ~found, lost ? ~uint32_t{0} : 0);
    Control::hand_over(landed, count_bits(found) * Staged::bytes);
  }

  /// Whether the warp's rows lie in memory as they do in the stage.
  TEGULA_DEVICE static bool lie_together(const cache::Row& row) {
    if (pitch != Staged::bytes) return false;
    const auto start = reinterpret_cast<uintptr_t>(row.codes);
    return ballot(start == shuffle(start, 0) + lane_index() * pitch && row) == all_keys;
  }

  TEGULA_DEVICE void fill(uint64_t keys, uint32_t word) const {
    TEGULA_NO_UNROLL
    for (; keys != 0; keys &= keys - 1) {
      TEGULA_UNROLL
      for (int byte = 0; byte < pitch; byte += 16 * warp_size) {
        const int own = byte + 16 * lane_index();
        if (own < pitch)
          store_shared(Stages::keys(at_).at(top_ + lowest_bit(keys), own),
                       Vector<uint32_t, 4>{{word, word, word, word}});
      }
    }
    fence_shared_for_async();  // TMA writes here next.
  }

  const Split& split_;
  const Problem& problem_;
  const Sources& sources_;
  int top_;  ///< This warp's first row.
  Cursor at_;
};

}  // namespace tegula::mla::sm90::coded
