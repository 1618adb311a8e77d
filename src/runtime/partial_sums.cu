#include "tegula/math/integer.h"
#include "tegula/tile/tile.h"

#include "runtime/partial_sums.h"

namespace tegula {
namespace {

// A block takes 32 channels of one line, and deals the parts to its shares.
struct AddUp {
  static constexpr int columns = 32;
  static constexpr int shares = 16;
  static constexpr int threads = columns * shares;

  PartialSums sums;

  TEGULA_DEVICE void operator()() const {
    const int thread = tile::thread_index();
    const int index = tile::block_index() % sums.lines();
    const int channel = tile::block_index() / sums.lines() * columns + thread % columns;
    const int parts = channel < sums.channels ? sums.parts : 0;
    tile::wait_for_previous_grid();
    tile::allow_next_grid();
    float total = 0;
    for (int part = thread / columns; part < parts; part += shares) {
      total += tile::load_global(sums.line(part, index) + channel);
    }
    const tile::SharedArray<float> totals{tile::shared_memory()};
    totals.store(thread, total);
    tile::sync_block();
    if (thread >= columns || channel >= sums.channels) return;
    for (int share = 1; share < shares; ++share) total += totals.load(share * columns + thread);
    sums.store_total(total, index, channel);
  }
};

}  // namespace

void PartialSums::add_up_on_gpu(void* stream) const {
  const int blocks = ceil_div(channels, AddUp::columns) * lines();
  tile::launch(AddUp{*this},
               {.blocks = blocks, .shared_bytes = 4 * AddUp::threads, .stream = stream, .overlap_previous = true});
}

}  // namespace tegula
