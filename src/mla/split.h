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

constexpr int wide_rows = 64;  ///< The most rows that a block holds.
constexpr int max_chunks = 64;

/// Whether every request's number of keys follows from the shapes.
TEGULA_HOST_DEVICE bool has_fixed_counts(const Problem& problem) {
  return problem.sparse && problem.lists[0].lengths == nullptr && problem.lists[1].lengths == nullptr;
}

/// How one line is shared out.
struct Team {
  int block_rows;
  int slab_cost;  ///< Of starting and finishing a slab, in tiles.
  Divider gang;   ///< Blocks in a gang.
  Divider slab_rows;
  bool paired;  ///< The two blocks of a cluster are in one gang, and load each tile together.

  static Team of(int block_rows, int gang, int slab_cost) {
    return {block_rows, slab_cost, Divider(gang), Divider(gang * block_rows), gang % 2 == 0};
  }
};

/// A request, or a bundle, on its line.
struct Item {
  int first_row;  ///< Rows count as query * group + head, and in a bundle run on from member to member.
  int rows;
  int slabs;
  int first_tile;
  int tiles;  ///< At least 1, so that rows without keys are written too.
};

struct alignas(16) Piece {
  Request request;  ///< Whose pages and masks apply.
  int bundle;       ///< The bundle whose members' rows are stacked, or -1 for the request's own rows.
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

/// A block's stretch of its line, measured from the start of the item in which it begins.
struct alignas(16) Share {
  int item;
  int begin;
  int end;
  int of_prefix;  ///< Which line.
};

/// 2^32 / gangs, rounded up: the part of a line that one gang takes.
TEGULA_HOST_DEVICE uint64_t gang_fraction(int gangs) { return uint64_t{UINT32_MAX / static_cast<uint32_t>(gangs)} + 1; }

/// The host keeps each line shorter than 2^31.
struct Split {
  Problem problem;
  Schedule schedule;
  Partials partials;  ///< Its rows are those that this launch works on.
  Team own_team;
  Team prefix_team;
  float prefix_weight;  ///< As in `Plan`.
  int block_slots;      ///< Of each block, among the partials.
  int gangs;            ///< On the requests' own line, when it is the only one.
  uint64_t fraction;    ///< `gang_fraction` of those.
  int first_token;
  int end_token;
  int whole_requests;  ///< As in `Plan`.
  bool may_be_even;    ///< Whether up to 32 requests of one slab divide the gangs, as `by_even_gangs` says.
  bool known_even;     ///< Whether that holds, and the shapes show that the requests are equal.
  int max_length;      ///< That a row of the page table allows.
  int even_slabs;      ///< Of each request, if all have the same rows in this launch; otherwise 0.
  Divider by_even_gangs;
  Divider by_kv_heads;
  Divider by_request_rows;  ///< For each KV head, when queries are not ragged.

  [[nodiscard]] TEGULA_DEVICE const Team& team(bool of_prefix) const { return of_prefix ? prefix_team : own_team; }

  [[nodiscard]] TEGULA_DEVICE int request_rows() const { return by_request_rows.divisor(); }

  [[nodiscard]] TEGULA_DEVICE int token_of(int request, int query) const {
    return problem.ragged() ? query : request * problem.queries + query;
  }

  [[nodiscard]] TEGULA_HOST_DEVICE int slabs(int rows, const Team& team) const {
    return team.slab_rows.quotient(rows + team.slab_rows.divisor() - 1) * problem.kv_heads;
  }

  [[nodiscard]] TEGULA_DEVICE Item item(int index, bool of_prefix) const {
    if (of_prefix) {
      const int rows = schedule.members(index) * request_rows();
      const int tiles = smaller(schedule.bundle_tiles(index), ceil_div(max_length, tile_keys));
      return {0, rows, slabs(rows, prefix_team), 0, larger(tiles, 1)};
    }
    const int first_tile = schedule.shared_tiles(index);
    const auto length = static_cast<unsigned>(within(problem.key_count(index), 0, max_length));
    const int tiles = larger(static_cast<int>(ceil_div(length, tile_keys)) - first_tile, 1);
    if (even_slabs > 0) return {0, request_rows(), even_slabs, first_tile, tiles};

    const int token = problem.ragged() ? problem.query_start(index) : index * problem.request_queries();
    const int end = problem.ragged() ? problem.query_start(index + 1) : token + problem.request_queries();
    const int first = larger(first_token, token);
    const int rows = larger(smaller(end_token, end) - first, 0) * problem.group();
    return {(first - token) * problem.group(), rows, slabs(rows, own_team), first_tile, tiles};
  }

  [[nodiscard]] TEGULA_DEVICE uint32_t cost(int index, bool of_prefix) const {
    const Item found = item(index, of_prefix);
    return static_cast<uint32_t>(found.slabs) * (found.tiles + team(of_prefix).slab_cost);
  }

  [[nodiscard]] TEGULA_DEVICE Place place(const Piece& piece, int row) const {
    int request = piece.request.index;
    row += piece.first_row;
    if (piece.bundle >= 0) {
      const auto [member, own_row] = by_request_rows.divide(row);
      request = schedule.member(piece.bundle, member);
      row = own_row;
    }
    const auto [query, head] = problem.by_group.divide(row);
    return {request, piece.request.first_query + query, piece.kv_head * problem.group() + head};
  }

  /// Enters a piece's row in its chain. Returns its slot, or -1 if `out` is to get the final values.
  TEGULA_DEVICE int link_row(const Piece& piece, int row, const Place& place) const {
    const int number = token_of(place.request, place.query) * problem.heads + place.head - partials.first_row;
    const int home = number + (piece.of_prefix != 0 ? partials.rows : 0);
    const bool chunks = problem.batch_invariant;
    const int step = chunks ? partials.rows : team(piece.of_prefix != 0).gang.divisor() * block_slots;
    const int own_slot = chunks ? number + piece.part * step : piece.slot + row;
    Partials::Chain& chain = partials.chains[home];
    if (piece.part == 0) {
      chain.second = own_slot + step;
      chain.step = piece.is_whole() ? 0 : step;
      chain.has_prefix = piece.first_tile > 0 ? 1 : 0;
    }
    if (piece.ends != 0) chain.last = own_slot;
    return piece.is_whole() ? -1 : piece.part == 0 ? home : own_slot;
  }
};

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

/// A stretch of each line: the requests' own in the low half, the prefixes' in the high one.
using Costs = uint64_t;

/// Which line this block works on, and where on it.
TEGULA_DEVICE Share choose_stretch(const Split& split, Costs totals) {
  auto total = static_cast<uint32_t>(totals);
  const auto prefix_total = static_cast<uint32_t>(totals >> 32);
  int gang = split.own_team.gang.quotient(tile::block_index());
  int gangs = split.gangs;
  uint64_t fraction = split.fraction;
  bool of_prefix = false;
  if (prefix_total > 0) {
    // The last pairs of blocks take the prefixes.
    const int pairs = tile::block_count() / 2;
    const float work = split.prefix_weight * static_cast<float>(prefix_total);
    const float part = quick_divide(work, work + static_cast<float>(total));
    const int prefix_pairs = within(static_cast<int>(rintf(part * static_cast<float>(pairs))), 1, pairs - 1);
    gangs = 2 * (pairs - prefix_pairs);
    of_prefix = gang >= gangs;
    if (of_prefix) {
      gang = (gang - gangs) / 2;
      gangs = prefix_pairs;
      total = prefix_total;
    }
    fraction = gang_fraction(gangs);
  }
  // No share is smaller than a tile, so that the gangs within a slab all get a piece of it.
  const uint64_t share = fraction * larger<uint32_t>(total, gangs);
  const auto edge = [&](int index) {
    return static_cast<int>(smaller(static_cast<uint32_t>(index * share >> 32), total));
  };
  return {0, edge(gang), edge(gang + 1), of_prefix ? 1 : 0};
}

/// Where all requests have one cost, each gets gangs of its own. Then no gang has a second piece to be paid for.
TEGULA_DEVICE Share even_share(const Split& split, int cost) {
  const auto [item, place] = split.by_even_gangs.divide(split.own_team.gang.quotient(tile::block_index()));
  const int start = split.own_team.slab_cost;
  const auto [each, more] = split.by_even_gangs.divide(cost - start);
  const auto edge = [&, each = each, more = more](int index) { return start + index * each + smaller(index, more); };
  const bool idle = edge(place) == edge(place + 1);
  return {item, idle ? 0 : edge(place), idle ? 0 : edge(place + 1), 0};
}

/// A gang's requests all have the cost of its first.
TEGULA_DEVICE Share whole_share(const Split& split) {
  const int first = split.own_team.gang.quotient(tile::block_index()) * split.whole_requests;
  return {first, 0, split.whole_requests * tile::shuffle(static_cast<int>(split.cost(first, false)), 0), 0};
}

template <int Threads>
constexpr int share_scratch_bytes = sizeof(Share) + Threads / tile::warp_size * sizeof(Costs);

/// `Threads` threads call this together, and meet in `sync`. Each takes a run of items.
template <int Threads, class Sync>
TEGULA_DEVICE Share find_share(const Split& split, int thread, tile::Shared scratch, Sync sync) {
  using namespace tile;
  if (split.whole_requests > 0) return whole_share(split);
  if (split.known_even) return even_share(split, shuffle(static_cast<int>(split.cost(0, false)), 0));
  const SharedArray<Costs> warp_totals{scratch + sizeof(Share)};
  const int batch = split.problem.requests();
  const int run = ceil_div(batch, Threads);
  const int first = thread * run;
  const int end = smaller(first + run, batch);
  const int own_warp = thread / warp_size;
  const int warps = ceil_div(smaller(batch, Threads), warp_size);

  Costs own = 0;
  Costs before = 0;
  bool even = false;
  if (own_warp < warps) {
    TEGULA_NO_UNROLL
    for (int index = first; index < end; ++index) {
      own += split.cost(index, false) + (split.schedule ? Costs{split.cost(index, true)} << 32 : 0);
    }
    before = prefix_sum(own) - own;
    if (lane_index() == warp_size - 1) warp_totals.store(own_warp, before + own);
    const Costs firsts = shuffle(own, 0);
    even = ballot(thread < batch && own != firsts) == 0 && firsts >> 32 == 0 && split.may_be_even;
  }
  sync();

  if (first < larger(batch, 1)) {
    Costs totals = 0;
    TEGULA_NO_UNROLL
    for (int warp = 0; warp < warps; ++warp) {
      if (warp == own_warp) before += totals;
      totals += warp_totals.load(warp);
    }
    const Share stretch = choose_stretch(split, totals);
    const int shift = 32 * stretch.of_prefix;
    auto skipped = static_cast<uint32_t>(stretch.begin) - static_cast<uint32_t>(before >> shift);
    if (even || stretch.begin >= stretch.end) {
      Share share{batch, 0, 0, stretch.of_prefix};
      if (even) share = even_share(split, static_cast<int>(own));
      if (first == 0) store_shared(scratch, share);
    } else if (skipped < static_cast<uint32_t>(own >> shift)) {
      int index = first;
      TEGULA_NO_UNROLL
      for (; index + 1 < end; ++index) {
        const uint32_t cost = split.cost(index, stretch.of_prefix != 0);
        if (skipped < cost) break;
        skipped -= cost;
      }
      const auto begin = static_cast<int>(skipped);
      store_shared(scratch, Share{index, begin, begin + (stretch.end - stretch.begin), stretch.of_prefix});
    }
  }
  sync();
  return load_shared<Share>(scratch);
}

/// The size of a chunk under batch invariance. Many chunks spread a lone request widely; long ones keep parts few.
TEGULA_HOST_DEVICE int chunk_tiles_log2(int tiles) {
  int bits = 2;
  while (1 << 2 * bits < tiles && 1 << bits < max_chunks) ++bits;
  while (max_chunks << bits < tiles) ++bits;
  return bits;
}

/// Goes through a block's pieces.
class Walker {
 public:
  TEGULA_DEVICE constexpr explicit Walker(const Share& share)
      : index_(share.item), begin_(share.begin), end_(share.end), of_prefix_(share.of_prefix != 0) {}

  /// The next piece, with no tiles if there is none. A piece of a bundle has no request yet, and still has to be
  /// matched against the page table.
  TEGULA_DEVICE Piece next(const Split& split) {
    const Team& team = split.team(of_prefix_);
    TEGULA_NO_UNROLL
    while (end_ > team.slab_cost && index_ < split.problem.requests()) {
      const Item item = split.item(index_, of_prefix_);
      const int cost = item.tiles + team.slab_cost;
      if (begin_ >= cost) {
        skip_slabs(begin_ / cost, cost);
        if (end_ <= team.slab_cost) break;
      }
      if (slab_ >= item.slabs) {
        ++index_;
        slab_ = 0;
        continue;
      }

      int first = larger(begin_ - team.slab_cost, 0);
      int last = smaller(end_ - team.slab_cost, item.tiles);
      int part = first;
      if (split.problem.batch_invariant) {  // A chunk goes with its first tile.
        const int bits = chunk_tiles_log2(item.tiles);
        part = (first + (1 << bits) - 1) >> bits;
        first = part << bits;
        if (first >= last && last < item.tiles) break;
        last = smaller(first + (1 << bits), item.tiles);
      }
      const Piece piece = make_piece(split, item, first, last, part);
      begin_ = last + team.slab_cost;
      if (begin_ >= end_) end_ = 0;
      if (first < last) return piece;
    }
    return {};
  }

  /// The request after that of the last piece, or a number past all if the share cannot reach it.
  [[nodiscard]] TEGULA_DEVICE int next_request() const { return end_ > 0 && !of_prefix_ ? index_ + 1 : INT32_MAX; }

 private:
  TEGULA_DEVICE void skip_slabs(int count, int cost) {
    slab_ += count;
    begin_ -= count * cost;
    end_ -= count * cost;
  }

  [[nodiscard]] TEGULA_DEVICE Piece make_piece(const Split& split, const Item& item, int first, int last,
                                               int part) const {
    const Team& team = split.team(of_prefix_);
    const auto [row_slab, kv_head] = split.by_kv_heads.divide(slab_);
    const int top =
        row_slab * team.slab_rows.divisor() + team.gang.divide(tile::block_index()).remainder * team.block_rows;
    return {.request = of_prefix_ ? Request{} : split.problem.request(index_),
            .bundle = of_prefix_ ? index_ : -1,
            .kv_head = kv_head,
            .first_row = item.first_row + top,
            .rows = within(item.rows - top, 0, team.block_rows),
            .first_tile = item.first_tile + first,
            .tiles = last - first,
            .part = part,
            .ends = last == item.tiles ? 1 : 0,
            .slot = split.partials.homes + tile::block_index() * split.block_slots,
            .of_prefix = of_prefix_ ? 1 : 0};
  }

  int index_;
  int slab_ = 0;
  int begin_;  ///< What is left of the share, from the start of the slab.
  int end_;
  bool of_prefix_;
};

}  // namespace tegula::mla
