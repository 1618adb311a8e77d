// Makes a schedule: sorts the requests by their pages, and bundles neighbours that begin alike. Pages are only
// sampled, on the assumption that two requests that have parted never meet again; decode kernels check every entry.
#include "tegula/math/integer.h"
#include "tegula/tile/tile.h"

#include "mla/prefixes.h"

namespace tegula::mla {
namespace {

using namespace tile;

/// A shorter prefix saves less than it costs to combine.
constexpr int least_shared_tiles = 8;

/// The page in which a request's first `tiles` tiles end, or `no_page` if it has fewer before its last key.
TEGULA_DEVICE int page_after(const Problem& problem, const Request& request, int tiles) {
  return tiles <= (request.length - 1) / tile_keys ? problem.page_of(request, tiles * tile_keys - 1) : no_page;
}

TEGULA_DEVICE Schedule::Entry* entries_of(const Problem& problem) {
  return static_cast<Schedule::Entry*>(problem.schedule);
}

/// A warp finds a request's position by counting those that come before it.
struct Sort {
  static constexpr int threads = 128;

  Problem problem;

  [[nodiscard]] TEGULA_DEVICE bool precedes(const Request& a, const Request& b) const {
    for (int tiles = least_shared_tiles;; tiles *= 2) {
      const int a_page = page_after(problem, a, tiles);
      const int b_page = page_after(problem, b, tiles);
      if (a_page != b_page) return a_page < b_page;
      if (a_page == no_page) return a.index < b.index;
    }
  }

  TEGULA_DEVICE void operator()() const {
    const int index = block_index() * (threads / warp_size) + warp_index();
    if (index >= problem.batch) return;
    const Request request = problem.request(index);
    int before = 0;
    for (int other = lane_index(); other < problem.batch; other += warp_size) {
      before += precedes(problem.request(other), request) ? 1 : 0;
    }
    before = reduce_lanes(before, Sum{});
    if (lane_index() == 0) entries_of(problem)[before] = {index, 0, 0, 0, 0, 0};
  }
};

/// One block links neighbours. Then a thread for each unbroken run of links cuts it into bundles.
struct Bundle {
  static constexpr int threads = 512;

  Problem problem;

  [[nodiscard]] TEGULA_DEVICE int common_tiles(const Request& a, const Request& b) const {
    const auto alike = [&](int tiles) {
      const int page = page_after(problem, a, tiles);
      return page != no_page && page == page_after(problem, b, tiles);
    };
    if (!alike(least_shared_tiles)) return 0;
    int low = least_shared_tiles;
    for (int high = a.length / tile_keys + 1; high - low > 1;) {
      const int middle = (low + high) / 2;
      (alike(middle) ? low : high) = middle;
    }
    return low;
  }

  /// Takes members while that saves more reads, and leaves one that has far more in common with its next neighbour.
  /// Returns the position after the bundle.
  [[nodiscard]] TEGULA_DEVICE int make_bundle(int first) const {
    Schedule::Entry* entries = entries_of(problem);
    int members = 1;
    int tiles = entries[first].link;
    for (; entries[first + members - 1].link > 0; ++members) {
      const int with_next = smaller(tiles, entries[first + members - 1].link);
      const bool saves = int64_t{members} * with_next > int64_t{members - 1} * tiles;
      if (!saves || entries[first + members].link > 4 * with_next) break;
      tiles = with_next;
    }
    if (members > 1) {
      entries[first].members = members;
      entries[first].bundle_tiles = tiles;
      for (int member = 0; member < members; ++member) entries[entries[first + member].request].shared_tiles = tiles;
    }
    return first + members;
  }

  TEGULA_DEVICE void operator()() const {
    Schedule::Entry* entries = entries_of(problem);
    for (int position = thread_index(); position + 1 < problem.batch; position += threads) {
      entries[position].link =
          common_tiles(problem.request(entries[position].request), problem.request(entries[position + 1].request));
    }
    sync_block();
    for (int start = thread_index(); start < problem.batch; start += threads) {
      if (start > 0 && entries[start - 1].link > 0) continue;
      int position = start;
      do {
        position = make_bundle(position);
      } while (entries[position - 1].link > 0);
    }
    sync_block();
    if (thread_index() < warp_size) list_bundles();
  }

  /// Moves each bundle from the entry of its first member to the front.
  TEGULA_DEVICE void list_bundles() const {
    Schedule::Entry* entries = entries_of(problem);
    for (int first = 0, listed = 0; first < problem.batch; first += warp_size) {
      const int position = first + lane_index();
      const Schedule::Entry found = position < problem.batch ? entries[position] : Schedule::Entry{};
      if (found.members > 0) entries[position].members = 0;
      const int count = prefix_sum(found.members > 0 ? 1 : 0);
      sync_warp();
      if (found.members > 0) {
        Schedule::Entry& bundle = entries[listed + count - 1];
        bundle.members = found.members;
        bundle.bundle_tiles = found.bundle_tiles;
        bundle.bundle_start = position;
      }
      listed += shuffle(count, warp_size - 1);
    }
  }
};

void run(const Problem& problem, const Resources& resources) {
  launch(Sort{problem}, {.blocks = ceil_div(problem.batch, Sort::threads / warp_size), .stream = resources.stream});
  launch(Bundle{problem}, {.stream = resources.stream});
}

}  // namespace

const Kernel<Problem> schedule_gpu{.name = "gpu", .device = DeviceKind::gpu, .run = run};

}  // namespace tegula::mla
