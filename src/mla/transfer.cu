// Writes tokens to a cache, or gathers them from it. A thread moves one run, and the threads of a group are neighbours.
#include "tegula/tile/tile.h"

#include "mla/transfer_runs.h"

namespace tegula::mla {
namespace {

using namespace tile;

template <class Format, bool Writes>
struct Move {
  static constexpr int threads = 4 * warp_size;

  Transfer transfer;
  Divider by_runs;  ///< Of a row, padded to whole groups.
  Divider by_kv_heads;

  TEGULA_DEVICE void operator()() const {
    allow_next_grid();
    const auto [line, run] = by_runs.divide(block_index() * threads + thread_index());
    const auto [token, kv_head] = by_kv_heads.divide(line);
    const RunMover<Format> mover{transfer, token, kv_head, run * run_columns};
    const bool inside = token < transfer.tokens && mover.first < transfer.width;
    wait_for_previous_grid();

    if constexpr (Writes) {
      const cache::Row row = inside ? transfer.row_of<Format>(token, kv_head) : cache::Row();
      const Run values = inside ? mover.load_values() : Run();
      const uint32_t rank = reduce_lanes<group_runs<Format> - 1>(top_rank(values), Max{});
      if (row) mover.encode(row, values, rank);
    } else if (inside) {
      const cache::Row row = transfer.row_of<Format>(token, kv_head);
      mover.store_values(row ? mover.decode(row) : Run());
    }
  }
};

template <bool Writes>
void run(const Transfer& transfer, const Resources& resources) {
  with_format_of(transfer, [&]<class Format>() {
    using Kernel = Move<Format, Writes>;
    const int runs = round_up(ceil_div(transfer.width, run_columns), group_runs<Format>);
    launch(Kernel{transfer, Divider(runs), Divider(transfer.kv_heads)},
           {.blocks = ceil_div(int64_t{transfer.tokens} * transfer.kv_heads * runs, Kernel::threads),
            .stream = resources.stream,
            .overlap_previous = true});
  });
}

}  // namespace

const Kernel<Transfer> write_gpu{.name = "gpu", .device = DeviceKind::gpu, .run = run<true>};
const Kernel<Transfer> gather_gpu{.name = "gpu", .device = DeviceKind::gpu, .run = run<false>};

}  // namespace tegula::mla
