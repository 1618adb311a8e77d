// Who does which work. Every block works this out for itself, from the lengths as they are when it runs.
//
// A request's query rows for one KV head are cut into slabs. A gang of blocks takes a slab's rows side by side, and
// walks its keys together. All slabs are laid end to end on a line of cost, which is cut evenly among the gangs, and
// a piece is what one block gets of one slab. Bundles that share a prefix lie on a second line, with gangs of its own.
#pragma once

#include "tegula/math/integer.h"
#include "tegula/tile/tile.h"

#include "mla/partials.h"
#include "mla/prefixes.h"

namespace tegula::mla {

constexpr int tile_cost_log2 = 10;
constexpr int tile_cost = 1 << tile_cost_log2;
constexpr int wide_rows = 64;  ///< The most rows that a block holds.
constexpr int max_chunks = 64;

/// How one line is shared out.
struct Team {
  int block_rows;
  int slab_cost;  ///< Of starting and finishing a slab, beyond its tiles.
  Divider gang;   ///< Blocks in a gang.
  Divider slab_rows;

  static Team of(int block_rows, int gang) {
    return {block_rows, gang > 1 ? 3 * tile_cost / 2 : tile_cost / 4, Divider(gang), Divider(gang * block_rows)};
  }
};

/// A request, or a bundle, on its line.
struct Item {
  Request request;  ///< Unset for a bundle.
  int first_row;    ///< Rows count as query * group + head, and in a bundle run on from member to member.
  int rows;
  int first_tile;
  int tiles;  ///< At least 1, so that rows without keys are written too.
};

struct alignas(16) Piece {
  Request request;  ///< Whose pages and masks apply.
  int bundle;       ///< The position of the bundle whose members' rows are stacked, or -1 for the request's own rows.
  int kv_head;
  int first_row;
  int rows;
  int first_tile;
  int tiles;  ///< 0 marks the end of a block's work.
  int part;   ///< 0 for the piece that starts a slab. Under batch invariance, the chunk's number.
  int ends;   ///< Whether it ends a slab.
  int slot;   ///< This block's slot for the first row.
  int of_prefix;

  /// Whether it has all its rows' keys, so that they need no combining.
  [[nodiscard]] TEGULA_DEVICE bool is_whole() const { return first_tile == 0 && ends != 0 && of_prefix == 0; }
};

/// A row of q and out.
struct Place {
  int request;
  int query;  ///< On the query axis.
  int head;
};

/// A block's stretch of its line.
struct alignas(16) Share {
  int64_t begin;
  int64_t size;
  int64_t item_begin;
  int item;       ///< The one in which `begin` lies; `batch` if there is none.
  int of_prefix;  ///< Which line.
};

struct Split {
  Problem problem;
  Schedule schedule;
  Partials partials;  ///< Its rows are those that this launch works on.
  Team teams[2];      ///< For the requests' own line, and that of prefixes.
  int gangs;          ///< On the requests' own line, when it is the only one.
  int first_token;
  int end_token;
  Divider by_kv_heads;
  Divider by_request_rows;  ///< For each KV head, when queries are not ragged.

  [[nodiscard]] TEGULA_DEVICE const Team& team(bool of_prefix) const { return teams[of_prefix ? 1 : 0]; }

  [[nodiscard]] TEGULA_DEVICE int request_rows() const { return by_request_rows.divisor(); }

  [[nodiscard]] TEGULA_DEVICE int token_of(int request, int query) const {
    return problem.query_starts ? query : request * problem.queries + query;
  }

  [[nodiscard]] TEGULA_DEVICE Item item(int index, bool of_prefix) const {
    if (of_prefix)
      return {{}, 0, schedule.members(index) * request_rows(), 0, std::max(schedule.bundle_tiles(index), 1)};
    const int first_tile = schedule.shared_tiles(index);
    const Request request = problem.request(index);
    const int token = token_of(index, request.first_query);
    const int first = std::max(first_token - token, 0);
    const int count = std::max(std::min(end_token - token, request.queries) - first, 0);
    const int tiles = std::max(ceil_div(request.length, tile_keys) - first_tile, 1);
    return {request, first * problem.group(), count * problem.group(), first_tile, tiles};
  }

  [[nodiscard]] TEGULA_DEVICE int slabs(const Item& item, const Team& team) const {
    return team.slab_rows.quotient(item.rows + team.slab_rows.divisor() - 1) * problem.kv_heads;
  }

  TEGULA_DEVICE static int64_t slab_cost(const Item& item, const Team& team) {
    return int64_t{item.tiles} * tile_cost + team.slab_cost;
  }

  [[nodiscard]] TEGULA_DEVICE int64_t cost(int index, bool of_prefix) const {
    const Item found = item(index, of_prefix);
    return slabs(found, team(of_prefix)) * slab_cost(found, team(of_prefix));
  }

  [[nodiscard]] TEGULA_DEVICE Place place(const Piece& piece, int row) const {
    int request = piece.request.index;
    row += piece.first_row;
    if (piece.bundle >= 0) {
      const auto [member, own_row] = by_request_rows.divide(row);
      request = schedule.request(piece.bundle + member);
      row = own_row;
    }
    const auto [query, head] = problem.by_group.divide(row);
    return {request, piece.request.first_query + query, piece.kv_head * problem.group() + head};
  }

  /// Finishes a piece's row, or records it as a part. Returns its slot, or -1 if `out` is to get the final values.
  TEGULA_DEVICE int close_row(const Piece& piece, int row, const Place& place, const Softmax& softmax) const {
    const int number = token_of(place.request, place.query) * problem.heads + place.head - partials.first_row;
    const int home = number + (piece.of_prefix != 0 ? partials.rows : 0);
    const bool chunks = problem.batch_invariant;
    const int step = chunks ? partials.rows : team(piece.of_prefix != 0).gang.divisor() * wide_rows;
    const int own_slot = chunks ? number + piece.part * step : piece.slot + row;
    Partials::Chain& chain = partials.chains[home];
    if (piece.part == 0) {
      chain.second = own_slot + step;
      chain.step = piece.is_whole() ? 0 : step;
      chain.has_prefix = piece.first_tile > 0 ? 1 : 0;
    }
    if (piece.ends != 0) chain.last = own_slot;
    if (piece.is_whole()) return -1;
    const int slot = piece.part == 0 ? home : own_slot;
    partials.headers[slot].score = softmax.log2_sum();
    return slot;
  }

  /// All `Threads` threads of a block call this together. It uses `share_scratch_bytes` of shared memory.
  template <int Threads>
  [[nodiscard]] TEGULA_DEVICE Share find_share(tile::Shared scratch) const;

  static constexpr int share_scratch_bytes = 512;
};

namespace detail {

struct Running {
  int64_t before;  ///< The sum over lower threads.
  int64_t total;
};

/// Only the first `warps` warps have values that are not 0.
TEGULA_DEVICE Running running_sum(int64_t value, tile::SharedArray<int64_t> warp_totals, int warps) {
  using namespace tile;
  const int own_warp = thread_index() / warp_size;
  const int64_t inclusive = prefix_sum(value);
  if (lane_index() == warp_size - 1) warp_totals.store(own_warp, inclusive);
  sync_block();
  Running running{inclusive - value, 0};
  TEGULA_NO_UNROLL
  for (int warp = 0; warp < warps; ++warp) {
    const int64_t sum = warp_totals.load(warp);
    running.total += sum;
    if (warp < own_warp) running.before += sum;
  }
  return running;
}

}  // namespace detail

/// Reads and writes a struct of several 16-byte words in shared memory.
template <class Record>
TEGULA_DEVICE Record load_record(tile::Shared address) {
  std::array<tile::Vector<int, 4>, sizeof(Record) / 16> words;
  TEGULA_UNROLL
  for (int i = 0; i < int{words.size()}; ++i) words[i] = tile::load_shared<tile::Vector<int, 4>>(address + 16 * i);
  return std::bit_cast<Record>(words);
}

template <class Record>
TEGULA_DEVICE void store_record(tile::Shared address, const Record& record) {
  const auto words = std::bit_cast<std::array<tile::Vector<int, 4>, sizeof(Record) / 16>>(record);
  TEGULA_UNROLL
  for (int i = 0; i < int{words.size()}; ++i) tile::store_shared(address + 16 * i, words[i]);
}

template <int Threads>
TEGULA_DEVICE Share Split::find_share(tile::Shared scratch) const {
  using namespace tile;
  const SharedArray<int64_t> warp_totals{scratch + sizeof(Share)};
  const int run = ceil_div(problem.batch, Threads);
  const int first = std::min(thread_index() * run, problem.batch);
  const int end = std::min(first + run, problem.batch);
  int64_t own_cost = 0;
  int64_t prefix_cost = 0;
  TEGULA_NO_UNROLL
  for (int index = first; index < end; ++index) {
    if (schedule) prefix_cost += cost(index, true);
    own_cost += cost(index, false);
  }
  const int warps = ceil_div(std::min(problem.batch, int{Threads}), warp_size);
  detail::Running line = detail::running_sum(own_cost, warp_totals, warps);
  int64_t run_cost = own_cost;
  int line_gangs = gangs;
  int gang = team(false).gang.quotient(block_index());
  bool of_prefix = false;

  if (schedule) {
    // The last pairs of blocks take the prefixes. A block needs about as long for a tile on either line.
    const auto prefixes = detail::running_sum(prefix_cost, warp_totals.from(Threads / warp_size), warps);
    if (prefixes.total > 0) {
      const int pairs = block_count() / 2;
      const auto work = static_cast<float>(2 * prefixes.total);
      const float part = quick_divide(work, work + static_cast<float>(line.total));
      const int prefix_pairs = std::clamp(static_cast<int>(part * static_cast<float>(pairs)), 1, pairs - 1);
      line_gangs = 2 * (pairs - prefix_pairs);
      of_prefix = gang >= line_gangs;
      if (of_prefix) {
        gang = (gang - line_gangs) / 2;
        line_gangs = prefix_pairs;
        line = prefixes;
        run_cost = prefix_cost;
      }
    }
  }

  // No share is smaller than a tile, so that the gangs within a slab all get a piece of it.
  const int64_t size = std::max<int64_t>(ceil_div(line.total, line_gangs), tile_cost);
  Share share{gang * size, size, line.before, first, of_prefix ? 1 : 0};
  if (share.begin >= line.total && thread_index() == 0) {
    share.item = problem.batch;
    store_record(scratch, share);
  }
  if (share.begin >= line.before && share.begin < line.before + run_cost) {
    TEGULA_NO_UNROLL
    for (; share.item + 1 < end; ++share.item) {
      const int64_t next = share.item_begin + cost(share.item, of_prefix);
      if (next > share.begin) break;
      share.item_begin = next;
    }
    store_record(scratch, share);
  }
  sync_block();
  return load_record<Share>(scratch);
}

/// The size of a chunk under batch invariance. Many chunks spread a lone request widely; long ones keep parts few.
TEGULA_HOST_DEVICE int chunk_tiles_log2(int tiles) {
int bits = 2;
while (1 << 2 * bits < tiles && 1 << bits < max_chunks) ++bits;
while (max_chunks << bits < tiles) ++bits;
return bits;
}

/// Calls `visit(piece)` for this block's pieces, until it returns false. A piece of a bundle still has to be matched
/// against the page table.
template <class Visit>
TEGULA_DEVICE void for_each_piece(const Split& split, const Share& share, Visit visit) {
  const bool of_prefix = share.of_prefix != 0;
  const Team& team = split.team(of_prefix);
  const int rank = team.gang.divide(tile::block_index()).remainder;
  int64_t position = share.item_begin - share.begin;  // Of the next slab, from the start of the share.
  for (int index = share.item; index < split.problem.batch && position < share.size; ++index) {
    const Item item = split.item(index, of_prefix);
    const int64_t cost = Split::slab_cost(item, team);
    const int slabs = split.slabs(item, team);
    int slab = position + cost <= 0 ? static_cast<int>(std::min<int64_t>(-position / cost, slabs)) : 0;
    for (position += slab * cost; slab < slabs && position < share.size; ++slab, position += cost) {
      // A tile goes to the share that holds its middle, and a chunk goes with its first tile.
      const int64_t middle = position + team.slab_cost + tile_cost / 2;
      const int chunk_log2 = split.problem.batch_invariant ? chunk_tiles_log2(item.tiles) : 0;
const int chunk = 1 << chunk_log2;
      const auto tiles_before = [&](int64_t limit) {
        const auto tiles =
            static_cast<int>(std::clamp<int64_t>((limit - middle + tile_cost - 1) >> tile_cost_log2, 0, item.tiles));
        return std::min((tiles + chunk - 1) & -chunk, item.tiles);
      };
      const int end = tiles_before(share.size);
      const auto [row_slab, kv_head] = split.by_kv_heads.divide(slab);
      const int top = row_slab * team.slab_rows.divisor() + rank * team.block_rows;
      for (int first = tiles_before(0); first < end;) {
        Piece piece{.request = item.request,
                    .bundle = of_prefix ? index : -1,
                    .kv_head = kv_head,
                    .first_row = item.first_row + top,
                    .rows = std::clamp(item.rows - top, 0, team.block_rows),
                    .first_tile = item.first_tile + first,
                    .tiles = end - first,
                    .part = first,
                    .ends = 0,
                    .slot = split.partials.homes + tile::block_index() * wide_rows,
                    .of_prefix = share.of_prefix};
        if (split.problem.batch_invariant) {
          piece.tiles = std::min(piece.tiles, chunk);
          piece.part = first >> chunk_log2;
        }
        first += piece.tiles;
        piece.ends = first == item.tiles ? 1 : 0;
        if (!visit(piece)) return;
      }
    }
  }
}

}  // namespace tegula::mla
