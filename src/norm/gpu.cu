// The norm on a GPU. A team of threads takes one group of a row. Each thread keeps its first pieces in registers from
// the sum to the write, so a group of up to 16 KiB is read once; what lies beyond that is read again.
#include <algorithm>

#include "tegula/math/integer.h"
#include "tegula/tile/team.h"

#include "norm/problem.h"
#include "runtime/channels.h"

namespace tegula::norm {
namespace {

constexpr int block_threads = 256;
constexpr int held = 4;
constexpr int scratch_bytes = 4 * block_threads / tile::warp_size;

// One thread's channels of a group.
template <class Channels>
struct Share {
  int first;
  int step;
  int end;

  template <class Visit>
  TEGULA_DEVICE void for_held(Visit visit) const {
    TEGULA_UNROLL
    for (int i = 0; i < held; ++i) {
      if (first + i * step < end) visit(Channels{first + i * step}, i);
    }
  }

  template <class Visit>
  TEGULA_DEVICE void for_rest(Visit visit) const {
    TEGULA_NO_UNROLL
    for (int channel = first + held * step; channel < end; channel += step) visit(Channels{channel});
  }

  template <class AnyProblem, class Visit>
  TEGULA_DEVICE void fetch_rest(const AnyProblem& p, int row, Visit visit) const {
    for_rest([&](Channels at) {
      Piece<Channels> piece;
      piece.fetch(p, at, row);
      visit(at, piece);
    });
  }
};

// Teams are numbered by row, or by part of the rows, and then by group.
template <class Channels>
struct Teams {
  int size = 8;
  int groups;
  int group_size;

  explicit Teams(const Problem& p) : groups(p.groups), group_size(p.group_size) {
    while (size < block_threads && size * held * Channels::width < group_size) size *= 2;
  }

  [[nodiscard]] int64_t blocks(int rows) const { return ceil_div(int64_t{rows} * groups * size, block_threads); }
  [[nodiscard]] TEGULA_DEVICE int row() const { return index() / groups; }

  /// An idle thread has no channels, but takes part in sums.
  [[nodiscard]] TEGULA_DEVICE Share<Channels> share(bool is_active) const {
    const int start = index() % groups * group_size;
    return {start + (tile::thread_index() & (size - 1)) * Channels::width, size * Channels::width,
            is_active ? start + group_size : 0};
  }

  /// Each call has a block barrier, so calls that alternate between the two buffers need no other.
  [[nodiscard]] TEGULA_DEVICE float sum(float value, int buffer) const {
    const tile::SharedArray<float> scratch{tile::shared_memory() + buffer * scratch_bytes};
    return tile::reduce_team(value, size, scratch, tile::Sum{});
  }

 private:
  [[nodiscard]] TEGULA_DEVICE int index() const {
    return tile::block_index() * (block_threads / size) + tile::thread_index() / size;
  }
};

template <class Channels>
struct Forward {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = 4;

  Problem p;
  Teams<Channels> teams;

  TEGULA_DEVICE void operator()() const {
    const int row = teams.row();
    const auto share = teams.share(row < p.rows);
    Piece<Channels> pieces[held];
    share.for_held([&](Channels at, int i) { pieces[i].fetch(p, at, row); });

    float squares = 0;
    const auto add = [&](Channels /*at*/, const Piece<Channels>& piece) {
      squares += Channels::total(piece.squares(p));
    };
    share.for_held([&](Channels at, int i) { add(at, pieces[i]); });
    share.fetch_rest(p, row, add);

    const float scale = p.scale(teams.sum(squares, 0));
    share.for_held([&](Channels at, int i) { pieces[i].write(p, at, row, scale); });
    share.fetch_rest(p, row, [&](Channels at, const Piece<Channels>& piece) { piece.write(p, at, row, scale); });
  }
};

// One wave of blocks. A team takes every `parts`-th row, and keeps the weight's gradient of its held pieces in shared
// memory.
template <class Channels>
struct Backward {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = 2;
  static constexpr int shared_bytes = 2 * scratch_bytes + 4 * held * Channels::width * threads;
  using Values = Channels::Values;

  BackwardProblem p;
  Teams<Channels> teams;
  PartialSums sums;

  TEGULA_DEVICE void operator()() const {
    const int part = teams.row();
    const auto own = teams.share(part < sums.parts);
    float* const weight_sums = sums.line(part, 0);
    const auto clear_bias = [&](Channels at) {
      if (p.bias) at.store_floats(weight_sums + sums.channels, {});
    };
    own.for_held([&](Channels at, int i) {
      keep(i, {});
      clear_bias(at);
    });
    own.for_rest([&](Channels at) {
      at.store_floats(weight_sums, {});
      clear_bias(at);
    });

    TEGULA_NO_UNROLL
    for (int first = 0; first < p.rows; first += sums.parts) {
      auto share = own;
      if (first + part >= p.rows) share.end = 0;
      take_row(share, first + part, weight_sums);
    }
    own.for_held([&](Channels at, int i) { at.store_floats(weight_sums, kept(i)); });
  }

 private:
  // Only one thread touches each of these words.
  TEGULA_DEVICE static tile::Shared word(int piece, int channel) {
    return tile::shared_memory() + 2 * scratch_bytes +
           4 * ((piece * Channels::width + channel) * threads + tile::thread_index());
  }

  TEGULA_DEVICE static Values kept(int piece) {
    return Values::generate([&](int i) { return tile::load_shared<float>(word(piece, i)); });
  }

  TEGULA_DEVICE static void keep(int piece, const Values& values) {
    TEGULA_UNROLL
    for (int i = 0; i < Channels::width; ++i) tile::store_shared(word(piece, i), values[i]);
  }

  TEGULA_DEVICE void take_row(const Share<Channels>& share, int row, float* weight_sums) const {
    Piece<Channels> pieces[held];
    share.for_held([&](Channels at, int i) { pieces[i].fetch(p, at, row); });

    // Too few blocks fit to keep memory busy through each other's arithmetic, so the next row starts for L2 now.
    if (const int next = row + sums.parts; next < p.rows) {
      share.for_held([&](Channels at, int /*i*/) {
        at.prefetch(p.x, next);
        at.prefetch(p.out, next);
        if (p.z) at.prefetch(p.z, next);
      });
    }

    float squares = 0;
    float products = 0;
    const auto add = [&](Channels at, const Piece<Channels>& piece) {
      products += Channels::total(piece.products(p, at));
      squares += Channels::total(piece.squares(p));
    };
    share.for_held([&](Channels at, int i) { add(at, pieces[i]); });
    share.fetch_rest(p, row, add);

    const float scale = p.scale(teams.sum(squares, 0));
    products = teams.sum(products, 1);
    const auto write = [&](Channels at, const Piece<Channels>& piece) {
      return piece.write_gradients(p, at, row, scale, products, weight_sums + sums.channels);
    };
    share.for_held([&](Channels at, int i) { keep(i, write(at, pieces[i]) + kept(i)); });
    share.fetch_rest(p, row, [&](Channels at, const Piece<Channels>& piece) {
      at.store_floats(weight_sums, at.load_floats(weight_sums) + write(at, piece));
    });
  }
};

bool is_wide(const Problem& p) {
  const auto fits = [&](const auto& view) {
    return gpu::fits(view, p.group_size) && (view.dtype == p.x.dtype || view.dtype == DType::f32);
  };
  return fits(p.x) && fits(p.z) && fits(p.out) && fits(p.weight) && fits(p.bias);
}

bool is_wide(const BackwardProblem& p) {
  return is_wide(static_cast<const Problem&>(p)) && gpu::fits(p.dx, p.group_size) && gpu::fits(p.dz, p.group_size);
}

void run_forward(const Problem& p, const Resources& resources) {
  gpu::with_channels(p.x.dtype, is_wide(p), [&]<class Channels>() {
    const Teams<Channels> teams(p);
    tile::launch(Forward<Channels>{p, teams},
                 {.blocks = teams.blocks(p.rows), .shared_bytes = scratch_bytes, .stream = resources.stream});
  });
}

int part_count(const BackwardProblem& p, const DeviceInfo& device) {
  return gpu::with_channels(p.x.dtype, is_wide(p), [&]<class Channels>() {
    const int threads = device.multiprocessors * Backward<Channels>::blocks_per_multiprocessor * block_threads;
    return std::min(p.rows, std::max(1, threads / Teams<Channels>(p).size / p.groups));
  });
}

size_t backward_workspace(const BackwardProblem& p, const DeviceInfo& device) {
  return p.sums(part_count(p, device)).bytes();
}

void run_backward(const BackwardProblem& p, const Resources& resources) {
  const PartialSums sums = p.sums(part_count(p, resources.device), resources.workspace);
  gpu::with_channels(p.x.dtype, is_wide(p), [&]<class Channels>() {
    const Teams<Channels> teams(p);
    tile::launch(Backward<Channels>{p, teams, sums}, {.blocks = teams.blocks(sums.parts),
                                                      .shared_bytes = Backward<Channels>::shared_bytes,
                                                      .stream = resources.stream});
  });
  sums.add_up_on_gpu(resources.stream);
}

}  // namespace

const Kernel<Problem> forward_gpu{.name = "general", .device = DeviceKind::gpu, .run = run_forward};
const Kernel<BackwardProblem> backward_gpu{
    .name = "general", .device = DeviceKind::gpu, .workspace = backward_workspace, .run = run_backward};

}  // namespace tegula::norm
