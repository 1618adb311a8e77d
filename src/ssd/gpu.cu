// The general GPU scan: any sizes and strides, at float32's precision.
#include <cmath>

#include "ssd/gpu_chunk.h"
#include "ssd/windows.h"

namespace tegula::ssd {
namespace general {
namespace {

// As many as leave each thread the registers for its terms.
constexpr int resident_blocks(bool is_float32) { return is_float32 ? 2 : 3; }

struct Plan {
  int channel_blocks;
  int64_t strands;  ///< Rows x heads x channel blocks.
  Windows windows;
  int64_t blocks;
  int64_t state_floats;

  Plan(const Problem& p, const DeviceInfo& device)
      : channel_blocks(ceil_div(p.head_dim, side)),
        strands(int64_t{p.batch} * p.heads * channel_blocks),
        state_floats(State::floats(p.state)) {
    // A window reads the states of all those before it, which limits their number.
    const int64_t room = int64_t{resident_blocks(p.x.dtype == DType::f32)} * device.multiprocessors;
    const int chunks = ceil_div(p.length, side);
    const auto wanted = static_cast<int>(std::min(room / strands + 1, static_cast<int64_t>(std::sqrt(4.0 * chunks))));
    if (wanted > 3) {
      const int length = ceil_div(chunks, wanted) * side;
      windows = {ceil_div(p.length, length), length, length};
    }
    blocks = std::min(room, strands * windows.per_pass());
  }

  [[nodiscard]] int64_t handovers() const { return strands * (windows.count - 1); }
  [[nodiscard]] int64_t floats() const { return (blocks + handovers()) * state_floats; }
};

/// A block's strand of `scan_window`.
template <class T>
struct Strand {
  ChunkScan<T> scan;
  float* handed;  ///< A state for each of its windows.

  [[nodiscard]] TEGULA_DEVICE float advance(int begin, int end, bool with_output) const {
    double log2_decay = 0;
    for (int first = begin; first < end; first += side) {
      log2_decay += scan.advance(first, smaller(side, end - first), with_output);
    }
    return static_cast<float>(log2_decay);
  }

  TEGULA_DEVICE void take_over(int first, int end, const Handover* handovers) const {
    const auto state_of = [&](int window) { return State{handed + window * State::floats(scan.p.state)}; };
    for (int n = 0; n < scan.p.state; n += piece_columns) {
      Piece piece = state_of(first).read(n);
      for (int next = first + 1; next < end; ++next) {
        decay_and_add(piece, handovers[next].log2_decay, state_of(next).read(n));
      }
      scan.state.write(n, piece);
    }
  }

  TEGULA_DEVICE void read_pool(int slot) const {
    const Problem& p = scan.p;
    for (int n = 0; n < p.state; n += piece_columns) {
      Piece piece{};
      for_each(piece, [&](Row row, Column column, float& value) {
        const int channel = scan.first_channel + row;
        if (slot == no_slot || channel >= p.head_dim || n + column >= p.state) return;
        value = p.initial.states.load(slot, scan.head, channel, n + column);
      });
      scan.state.write(n, piece);
    }
  }

  TEGULA_DEVICE void write_pool(const Pool& pool, int slot) const {
    const Problem& p = scan.p;
    for (int n = 0; n < p.state; n += piece_columns) {
      Piece piece = scan.state.read(n);
      for_each(piece, [&](Row row, Column column, float& value) {
        const int channel = scan.first_channel + row;
        if (channel < p.head_dim && n + column < p.state)
          pool.states.store(value, slot, scan.head, channel, n + column);
      });
    }
  }
};

template <class T>
struct Scan {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = resident_blocks(!Half<T>);

  Problem p;
  Plan plan;
  float* states;  ///< One for each block, then one for each handover.
  Handover* handovers;
  bool first_pass;

  TEGULA_DEVICE void operator()() const {
    for (int64_t item = tile::block_index(); item < plan.strands * plan.windows.per_pass(); item += plan.blocks) {
      run_item(item % plan.strands, plan.windows.first_of_pass(first_pass) + static_cast<int>(item / plan.strands));
    }
  }

 private:
  TEGULA_DEVICE void run_item(int64_t index, int window) const {
    const auto row_head = static_cast<int>(index / plan.channel_blocks);
    const int64_t handed = index * (plan.windows.count - 1);
    const int64_t own_state = first_pass ? plan.blocks + handed + window : tile::block_index();
    const Strand<T> strand{{.p = p,
                            .row = row_head / p.heads,
                            .head = row_head % p.heads,
                            .first_channel = static_cast<int>(index % plan.channel_blocks) * side,
                            .state = {states + own_state * plan.state_floats}},
                           states + (plan.blocks + handed) * plan.state_floats};
    const Handover handover =
        scan_window(strand, p, strand.scan.row, plan.windows, window, first_pass, handovers + handed);
    if (first_pass && tile::thread_index() == 0) handovers[handed + window] = handover;
  }
};

size_t workspace(const Problem& problem, const DeviceInfo& device) {
  const Plan plan(problem, device);
  return plan.floats() * sizeof(float) + plan.handovers() * sizeof(Handover);
}

void run(const Problem& problem, const Resources& resources) {
  const Plan plan(problem, resources.device);
  auto* states = reinterpret_cast<float*>(resources.workspace);
  auto* handovers = reinterpret_cast<Handover*>(states + plan.floats());
  with_float_type(problem.x.dtype, [&]<class T>() {
    const tile::Launch shape{
        .blocks = plan.blocks, .shared_bytes = ChunkScan<T>::shared_bytes, .stream = resources.stream};
    if (plan.windows.count > 1) tile::launch(Scan<T>{problem, plan, states, handovers, true}, shape);
    tile::launch(Scan<T>{problem, plan, states, handovers, false}, shape);
  });
}

}  // namespace
}  // namespace general

const Kernel<Problem> scan_gpu{
    .name = "general", .device = DeviceKind::gpu, .workspace = general::workspace, .run = general::run};

}  // namespace tegula::ssd
