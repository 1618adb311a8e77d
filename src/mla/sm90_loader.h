// The loader group of the Hopper kernel: it walks the block's pieces and fills the stages. Each warp owns 16 keys of a
// stage. It uses TMA where those lie in one page, and otherwise gathers them row by row, with zeros past the end.
#pragma once

#include "mla/sm90_layout.h"

namespace tegula::mla::sm90 {

template <class T>
struct CacheViews {
  using View = TmaView<SharedTile<T, warp_keys, rope_columns>, 4>;

  View latent;
  View rope;
  int rope_column;  ///< Without a RoPE part, `rope` is `latent` and this is past its end, where TMA reads zeros.
  Reuse reuse;
};

/// Where a lane's key lies.
struct KeyAddress {
  int page;
  int token;
  bool present;  ///< Below the length. If it is present in `no_page`, it reads as NaN.
};

TEGULA_DEVICE KeyAddress find_key(const Problem& problem, const Request& request, int tile) {
  const int key = tile * tile_keys + group_thread() / warp_size * warp_keys + lane_index() % warp_keys;
  const bool present = key < request.length;
  return {present && !request.broken ? problem.page_of(request, key) : no_page,
          problem.pages.by_size.divide(key).remainder, present};
}

template <class Loop>
class Loader {
  using T = typename Loop::T;
  static constexpr int run = 16 / sizeof(T);
  static constexpr int64_t absent = -1;

 public:
  TEGULA_DEVICE Loader(const Split& split, const CacheViews<T>& cache, bool paired, int tune)
      : split_(split), problem_(split.problem), cache_(cache), paired_(paired), tune_(tune) {}

  TEGULA_DEVICE void run_share(const Share& share) {
    for_each_piece(split_, share, [&](const Piece& whole) {
      const Members members = Loop::wide && whole.bundle >= 0 ? match_bundle(whole) : Members{0, 1, true};
      TEGULA_NO_UNROLL
      for (int member = members.first; member < (members.together ? members.first + 1 : members.end); ++member) {
        load_piece(Loop::wide && whole.bundle >= 0 ? piece_of(whole, member, members.together) : whole);
      }
      return true;
    });
    open(Piece{});
    hand_over(left, at_.left, 0);
  }

 private:
  /// The members of a bundle that have rows in a slab.
  struct Members {
    int first;
    int end;
    bool together;  ///< The schedule was right: they have the same pages in the piece, and no mask reaches it.
  };

  TEGULA_DEVICE Members match_bundle(const Piece& piece) const {
    const int top = piece.first_row - cluster_rank() * wide_rows;
    const int first = split_.by_request_rows.quotient(top);
    const int end =
        std::min(split_.by_request_rows.quotient(top + 2 * wide_rows - 1) + 1, split_.schedule.members(piece.bundle));
    const int end_key = (piece.first_tile + piece.tiles) * tile_keys;
    const int member = first + group_thread() % (end - first);
    const Request leader = problem_.request(split_.schedule.request(piece.bundle + first));
    const Request request = problem_.request(split_.schedule.request(piece.bundle + member));

    bool same = problem_.unmasked_keys(leader) >= end_key && problem_.unmasked_keys(request) >= end_key;
    if (same) {
      const Pages& pages = problem_.pages;
      const int end_entry = pages.by_size.quotient(end_key - 1) + 1;
      const int stride = warpgroup_size / (end - first);
      for (int entry = pages.by_size.quotient(piece.first_tile * tile_keys) + group_thread() / (end - first);
           entry < end_entry; entry += stride) {
        same &= pages.page(request.index, request.first_entry + entry) ==
                pages.page(leader.index, leader.first_entry + entry);
      }
    }
    const auto vote = static_cast<uint8_t>(ballot(!same) != 0);
    sync_group(loader_group);
    if (lane_index() == 0) store_shared(Loop::votes() + group_thread() / warp_size, vote);
    sync_group(loader_group);
    return {first, end, load_shared<uint32_t>(Loop::votes()) == 0};
  }

  /// A bundle's piece with its leader's pages; or, where the schedule was wrong, one member's rows of it.
  TEGULA_DEVICE Piece piece_of(Piece piece, int member, bool together) const {
    piece.request = problem_.request(split_.schedule.request(piece.bundle + member));
    if (together) return piece;
    const int top = piece.first_row - member * split_.request_rows();
    const int skipped = std::max(-top, 0);
    piece.bundle = -1;
    piece.first_row = top + skipped;
    piece.rows = std::max(std::min(piece.rows, split_.request_rows() - top) - skipped, 0);
    piece.slot += skipped;
    return piece;
  }

  /// The first left stage of a piece brings its record.
  TEGULA_DEVICE void open(const Piece& piece) const {
    Loop::released(left).wait_previous_turn(at_.left);
    if (group_thread() == 0) store_record(Loop::piece(at_.piece), piece);
  }

  TEGULA_DEVICE void load_piece(Piece piece) {
    // A broken request has keys without end, all in no page.
    if (piece.request.broken) piece.request.length = INT32_MAX;
    KeyAddress key = find_key(problem_, piece.request, piece.first_tile);
    load_queries(piece);
    at_.next_piece();
    TEGULA_NO_UNROLL
    for (int tile = 0; tile < piece.tiles; ++tile) {
      if (tile > 0) key = find_key(problem_, piece.request, piece.first_tile + tile);
      load_keys(key, piece.kv_head);
    }
  }

  TEGULA_DEVICE void load_queries(const Piece& piece) {
    constexpr int count = Loop::rows / warpgroup_warps;
    const int row = group_thread() / warp_size * count + lane_index() % count;
    const Place place = row < piece.rows ? split_.place(piece, row) : Place{};
    const auto source = [&](const View<4>& view) {
      return row < piece.rows ? view.offset(place.request, place.query, place.head) : absent;
    };
    open(piece);
    gather_left(Loop::left_queries(at_), problem_.q_latent, source(problem_.q_latent), problem_.q_rope,
                source(problem_.q_rope));
    if constexpr (Loop::wide) {
      Loop::landed(left)[at_.left].include_copies();
      hand_over(left, at_.left, 0);
      at_.next_left();
      // The right side has one buffer, which is free once the piece before has all its weights.
      Loop::weighed(right).wait(at_.right.stage > 0 ? Cursor{at_.right.stage - 1, at_.right.parity}
                                                    : Cursor{Loop::right_stages - 1, at_.right.parity ^ 1});
      Loop::released(left).wait_previous_turn(at_.left);
    }
    gather(Loop::right_queries(at_), problem_.q_latent.at<T>() + Loop::half, source(problem_.q_latent), Loop::half);
    Loop::landed(left)[at_.left].include_copies();
  }

  TEGULA_DEVICE void load_keys(const KeyAddress& key, int kv_head) {
    const int page = shuffle(key.page, 0);
    const int token = shuffle(key.token, 0);
    Loop::released(left).wait_previous_turn(at_.left);
    if (ballot(key.page == no_page) == 0 && token + warp_keys <= problem_.pages.size && !(tune_ & 1)) {
      fetch_keys(page, token, kv_head);
    } else {
      gather_keys(key, kv_head);
    }
    at_.next_left();
    at_.next_right();
  }

  /// In a pair, the blocks' warps take turns to fetch for both.
  TEGULA_DEVICE void fetch_keys(int page, int token, int kv_head) const {
    const int warp = warp_index() % warpgroup_warps;
    const bool fetches = !paired_ || warp % 2 == cluster_rank();
    const auto start = [&](auto target, const auto& view, int column, Barrier barrier) {
      const auto rows = target.template part<warp_keys, decltype(target)::columns>(warp * warp_keys, 0);
      if (Loop::wide && paired_) {
        tma_multicast(rows, view, {page, token, kv_head, column}, barrier, 0b11, cache_.reuse);
      } else {
        tma_load(rows, view, {page, token, kv_head, column}, barrier, cache_.reuse);
      }
    };
    constexpr int column_bytes = warp_keys * sizeof(T);

    if (fetches && elect_lane()) {
      start(Loop::latent(Loop::left_stage(at_.left)), cache_.latent, 0, Loop::landed(left)[at_.left]);
      start(Loop::rope(Loop::left_stage(at_.left)), cache_.rope, cache_.rope_column, Loop::landed(left)[at_.left]);
    }
    hand_over(left, at_.left, (Loop::half + rope_columns) * column_bytes);
    Loop::released(right).wait_previous_turn(at_.right);
    if (fetches && elect_lane())
      start(Loop::right_stage(at_.right), cache_.latent, Loop::half, Loop::landed(right)[at_.right]);
    hand_over(right, at_.right, Loop::half * column_bytes);
  }

  TEGULA_DEVICE void gather_keys(const KeyAddress& key, int kv_head) const {
    const auto source = [&](const View<4>& view) {
      return key.present ? view.offset(key.page, key.token, kv_head) : absent;
    };
    Loop::released(right).wait_previous_turn(at_.right);
    if (ballot(key.present && key.page == no_page) != 0) {
      fill_with_nan(Loop::left_stage(at_.left));
      fill_with_nan(Loop::right_stage(at_.right));
      fence_shared_for_async();
    } else {
      gather_left(Loop::left_stage(at_.left), problem_.latent, source(problem_.latent), problem_.rope,
                  source(problem_.rope));
      gather(Loop::right_stage(at_.right), problem_.latent.at<T>() + Loop::half, source(problem_.latent), Loop::half);
      Loop::landed(left)[at_.left].include_copies();
    }
    hand_over(left, at_.left, 0);
    hand_over(right, at_.right, 0);
  }

  template <class Tile>
  TEGULA_DEVICE void gather_left(Tile target, const View<4>& latent, int64_t latent_offset, const View<4>& rope,
                                 int64_t rope_offset) const {
    gather(Loop::latent(target), latent.at<T>(), latent_offset, Loop::half);
    gather(Loop::rope(target), rope.at<T>(), rope_offset, problem_.rope_width);
  }

  /// Starts copying this warp's quarter of a tile's rows, of which lane l gives the offset of row l. Rows that are
  /// `absent`, and columns from `width` on, get zeros. Eight lanes take a row, 128 bytes at a time.
  template <class Tile>
  TEGULA_DEVICE static void gather(Tile target, const T* data, int64_t offset, int width) {
    constexpr int count = Tile::rows / warpgroup_warps;
    constexpr int row_lanes = Tile::panel_columns / run;
    const int column = lane_index() % row_lanes * run;
    TEGULA_UNROLL
    for (int first = 0; first < count; first += warp_size / row_lanes) {
      const int row = first + lane_index() / row_lanes;
      const int64_t start = shuffle(offset, row);
      const bool inside = start != absent && column < width;
      const T* source = inside ? data + start + column : data;
      const Shared place = target.at(group_thread() / warp_size * count + row, column);
      TEGULA_UNROLL
      for (int panel = 0; panel < Tile::columns / Tile::panel_columns; ++panel) {
        copy_async<16>(place + panel * Tile::panel_stride, source + panel * Tile::panel_columns, inside ? 16 : 0);
      }
    }
  }

  template <class Tile>
  TEGULA_DEVICE static void fill_with_nan(Tile target) {
    const int top = group_thread() / warp_size * warp_keys;
    TEGULA_NO_UNROLL
    for (int word = lane_index(); word < warp_keys * Tile::columns / 2; word += warp_size) {
      store_shared(target.at(top + word % warp_keys, word / warp_keys * 2), ~uint32_t{0});
    }
  }

  /// Ends this warp's part in filling a stage, to which TMA is to bring `bytes` for it.
  TEGULA_DEVICE static void hand_over(int side, Cursor step, int bytes) {
    sync_warp();
    if (elect_lane()) Loop::landed(side)[step].arrive_and_expect(bytes);
  }

  const Split& split_;
  const Problem& problem_;
  const CacheViews<T>& cache_;
  bool paired_;
  int tune_;
  typename Loop::Position at_;
};

}  // namespace tegula::mla::sm90
