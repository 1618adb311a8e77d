// The general GPU scan: any sizes and strides, at float32's precision.
//
// With too few heads to fill the GPU, rows are cut into windows and there are two passes. The first finishes whatever
// starts in a window, and hands on the state at the window's end. The second does the tokens that go on from an earlier
// window, and all of the last one. So a sequence's initial state is always read before another block overwrites it.
#include <cmath>

#include "ssd/gpu_chunk.h"
#include "ssd/split.h"
#include "ssd/warp_search.h"

namespace tegula::ssd {
namespace general {
namespace {

// As many as leave each thread the registers for its terms.
constexpr int resident_blocks(bool is_float32) { return is_float32 ? 2 : 3; }

/// What a window did to the state that it was given.
struct Handover {
  float log2_decay;
  int replaced;  ///< A sequence starts in the window.
};

struct Plan {
  int channel_blocks;
  int64_t strands;  ///< Rows x heads x channel blocks.
  int windows = 1;
  int window_length;
  int64_t blocks;
  int64_t state_floats;

  Plan(const Problem& p, const DeviceInfo& device)
      : channel_blocks(ceil_div(p.head_dim, side)),
        strands(int64_t{p.batch} * p.heads * channel_blocks),
        window_length(p.length),
        state_floats(State::floats(p.state)) {
    // Each pass leaves one window out. A window also reads the states of all those before it, which limits their
    // number.
    const int64_t room = int64_t{resident_blocks(p.x.dtype == DType::f32)} * device.multiprocessors;
    const int chunks = ceil_div(p.length, side);
    const auto wanted = static_cast<int>(std::min(room / strands + 1, static_cast<int64_t>(std::sqrt(4.0 * chunks))));
    if (wanted > 3) {
      window_length = ceil_div(chunks, wanted) * side;
      windows = ceil_div(p.length, window_length);
    }
    blocks = std::min(room, strands * std::max(1, windows - 1));
  }

  [[nodiscard]] int64_t handovers() const { return strands * (windows - 1); }
  [[nodiscard]] int64_t floats() const { return (blocks + handovers()) * state_floats; }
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
    const int first_window = first_pass || plan.windows == 1 ? 0 : 1;
    const int64_t items = plan.strands * std::max(1, plan.windows - 1);
    for (int64_t item = tile::block_index(); item < items; item += plan.blocks) {
      scan_window(item % plan.strands, first_window + static_cast<int>(item / plan.strands));
    }
  }

 private:
  [[nodiscard]] TEGULA_DEVICE int64_t handover(int64_t strand, int window) const {
    return strand * (plan.windows - 1) + window;
  }

  [[nodiscard]] TEGULA_DEVICE State state_at(int64_t index) const { return {states + index * plan.state_floats}; }

  TEGULA_DEVICE void scan_window(int64_t strand, int window) const {
    const auto row_head = static_cast<int>(strand / plan.channel_blocks);
    const ChunkScan<T> scan{
        .p = p,
        .row = row_head / p.heads,
        .head = row_head % p.heads,
        .first_channel = static_cast<int>(strand % plan.channel_blocks) * side,
        .state = state_at(first_pass ? plan.blocks + handover(strand, window) : tile::block_index()),
    };
    const bool last = window == plan.windows - 1;
    const int from = window * plan.window_length;
    Runs<WarpSearch> runs(p, scan.row, from, last ? p.length : from + plan.window_length);

    bool replaced = false;
    double log2_decay = 0;
    for (bool started = false; !runs.done(); started = true) {
      const Run run = runs.next();
      if (run.opens && !first_pass && !last) break;
      if (run.opens || (!started && first_pass)) {
        read_pool(scan, run.initial_slot);
      } else if (!started) {
        take_over(scan.state, strand, window);
      }
      replaced |= run.opens;
      const bool exact = replaced || !first_pass;
      if (!exact && !run.outlasts) continue;
      for (int first = run.begin; first < run.end; first += side) {
        log2_decay += scan.advance(first, std::min(int{side}, run.end - first), exact);
      }
      if (exact) {
        write_pool(scan, p.saved, run.saved_slot);
        write_pool(scan, p.final, run.final_slot);
      }
    }
    if (first_pass && tile::thread_index() == 0) {
      handovers[handover(strand, window)] = {.log2_decay = static_cast<float>(log2_decay), .replaced = replaced};
    }
  }

  // Nothing from before the sequence's start is read: even times zero, it could be NaN.
  TEGULA_DEVICE void take_over(State state, int64_t strand, int window) const {
    const int64_t end = handover(strand, window);
    int64_t begin = end - 1;
    while (begin > handover(strand, 0) && handovers[begin].replaced == 0) --begin;
    for (int n = 0; n < p.state; n += piece_columns) {
      Piece piece = state_at(plan.blocks + begin).read(n);
      for (int64_t next = begin + 1; next < end; ++next) {
        decay_and_add(piece, handovers[next].log2_decay, state_at(plan.blocks + next).read(n));
      }
      state.write(n, piece);
    }
  }

  TEGULA_DEVICE void read_pool(const ChunkScan<T>& scan, int slot) const {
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

  TEGULA_DEVICE void write_pool(const ChunkScan<T>& scan, const Pool& pool, int slot) const {
    if (slot == no_slot) return;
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
    if (plan.windows > 1) tile::launch(Scan<T>{problem, plan, states, handovers, true}, shape);
    tile::launch(Scan<T>{problem, plan, states, handovers, false}, shape);
  });
}

}  // namespace
}  // namespace general

const Kernel<Problem> scan_gpu{
    .name = "general", .device = DeviceKind::gpu, .workspace = general::workspace, .run = general::run};

}  // namespace tegula::ssd
