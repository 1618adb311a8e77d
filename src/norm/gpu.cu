// The norm on a GPU. A team of threads takes one group of a row. Each thread keeps its first pieces in registers from
// the sum to the write, so a group of up to 16 KiB is read once; what lies beyond that is read again.
#include <algorithm>

#include "tegula/math/integer.h"
#include "tegula/tile/team.h"

#include "norm/problem.h"
#include "runtime/channels.h"

namespace tegula::norm {
namespace {

// One thread's channels of a group.
template <class Channels, int Held, bool HasRest = true>
struct Share {
  int first;
  int step;
  int end;

  template <class Visit>
  TEGULA_DEVICE void for_held(Visit visit) const {
    TEGULA_UNROLL
    for (int i = 0; i < Held; ++i) {
      if (first + i * step < end) visit(Channels{first + i * step}, i);
    }
  }

  template <class Visit>
  TEGULA_DEVICE void for_rest(Visit visit) const {
    TEGULA_NO_UNROLL
    for (int channel = first + Held * step; HasRest && channel < end; channel += step) visit(Channels{channel});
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

// Teams are numbered by row, or by part of the rows, and then by group. Their size is a power of two; or if `Packed`,
// also any number of warps, which may leave a block's last warps without a team.
template <class Channels, int Threads, int Held, bool Packed>
struct Teams {
  int size = 8;
  int in_block;
  int groups;
  int group_size;

  explicit Teams(const Problem& p) : groups(p.groups), group_size(p.group_size) {
    const int wanted = ceil_div(group_size, Held * Channels::width);
    while (size < Threads && size < wanted) size += Packed ? std::min(size, int{tile::warp_size}) : size;
    in_block = Threads / size;
    // A lone team loads a multiprocessor's four schedulers evenly.
    if (in_block == 1) size = round_up(size, 4 * tile::warp_size);
  }

  [[nodiscard]] int64_t blocks(int rows) const { return ceil_div(int64_t{rows} * groups, in_block); }
  [[nodiscard]] TEGULA_DEVICE int row() const { return index() / groups; }

  /// An idle thread has no channels, but takes part in sums.
  template <bool HasRest = true>
  [[nodiscard]] TEGULA_DEVICE Share<Channels, Held, HasRest> share(bool is_active) const {
    const int start = index() % groups * group_size;
    return {start + member() * Channels::width, size * Channels::width,
            is_active && has_team() ? start + group_size : 0};
  }

  template <class T>
  static constexpr int scratch_bytes = sizeof(T) * Threads / tile::warp_size;

  /// Each call has a block barrier, so calls that alternate between the two buffers need no other.
  template <class T>
  [[nodiscard]] TEGULA_DEVICE T sum(T value, int buffer) const {
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    const auto add = [](Bits a, Bits b) { return std::bit_cast<Bits>(std::bit_cast<T>(a) + std::bit_cast<T>(b)); };
    Bits total = tile::reduce_neighbours(std::bit_cast<Bits>(value), size, add);
    if (size > tile::warp_size) {
      // Lanes add up the warps' sums: one after another, that would take as long as a row's arithmetic.
      const tile::SharedArray<Bits> scratch{tile::shared_memory() + buffer * scratch_bytes<T>};
      if (tile::lane_index() == 0) scratch.store(tile::thread_index() / tile::warp_size, total);
      tile::sync_block();
      const int first = (tile::thread_index() - member()) / tile::warp_size;
      const bool has_part = tile::lane_index() * tile::warp_size < size && has_team();
      total = tile::reduce_lanes(has_part ? scratch.load(first + tile::lane_index()) : 0, add);
    }
    return std::bit_cast<T>(total);
  }

 private:
  [[nodiscard]] TEGULA_DEVICE int own() const { return static_cast<unsigned>(tile::thread_index()) / size; }
  [[nodiscard]] TEGULA_DEVICE int member() const {
    return Packed ? tile::thread_index() - own() * size : tile::thread_index() & (size - 1);
  }
  [[nodiscard]] TEGULA_DEVICE bool has_team() const { return !Packed || own() < in_block; }
  [[nodiscard]] TEGULA_DEVICE int index() const { return tile::block_index() * in_block + own(); }
};

template <class Channels>
struct Forward {
  static constexpr int threads = 256;
  static constexpr int blocks_per_multiprocessor = Channels::alignment == 2 ? 3 : 4;
  static constexpr int held = 4;

  Problem p;
  Teams<Channels, threads, held, false> teams{p};

  TEGULA_DEVICE void operator()() const {
    const int row = teams.row();
    const auto share = teams.share(row < p.rows);

    // The weight is needed only after the sum. With few rows, it would be a second wait for memory.
    if (row == 0) share.for_held([&](Channels at, int /*i*/) { at.prefetch_parameter(p.weight); });
    tile::wait_for_previous_grid();
    tile::allow_next_grid();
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

struct alignas(8) RowSums {
  float squares;
  float products;

  TEGULA_DEVICE RowSums operator+(RowSums b) const { return {squares + b.squares, products + b.products}; }
};

// Rows that are read once leave L2 first, which keeps it for those that were prefetched.
template <class Channels>
struct ReadOnce : Channels {
  [[nodiscard]] TEGULA_DEVICE Channels::Raw fetch(const View<2>& view, int row) const {
    return Channels::template fetch<tile::Reuse::none>(view, row);
  }
};

// Instructions are nearly as scarce as bytes, so each order of a gate without a bias is a kernel of its own, for groups
// that registers hold.
enum class Form : uint8_t { gated_input, gated_output, any };

// One wave of blocks. A team takes every `parts`-th row. While it works on one, the next is on its way to registers,
// and the one after that to L2.
template <class Channels, Form Known>
struct Backward {
  static constexpr int threads = 512;
  static constexpr int held = 2;
  static constexpr bool has_rest = Known == Form::any;
  using Values = Channels::Values;
  using Own = Share<Channels, held, has_rest>;

  BackwardProblem given;
  Teams<Channels, threads, held, true> teams{given};
  PartialSums sums{};

  TEGULA_DEVICE void operator()() const {
    BackwardProblem p = given;
    if constexpr (Known != Form::any) {
      p.gates_input = Known == Form::gated_input;
      p.gates_output = Known == Form::gated_output;
      p.bias = {};
    }
    tile::wait_for_previous_grid();
    tile::allow_next_grid();
    const int part = teams.row();
    const Own own = teams.template share<has_rest>(part < sums.parts);
    float* const weight_sums = sums.line(part, 0);
    const auto clear_bias = [&](Channels at) {
      if (p.bias) at.store_floats(weight_sums + sums.channels, {});
    };
    own.for_held([&](Channels at, int /*i*/) { clear_bias(at); });
    own.for_rest([&](Channels at) {
      at.store_floats(weight_sums, {});
      clear_bias(at);
    });

    const auto share_of = [&](int row) { return Own{own.first, own.step, row < p.rows ? own.end : 0}; };
    Values dweights[held] = {};
    Piece<Channels> next[held];
    share_of(part).for_held([&](Channels at, int i) { next[i].fetch(p, at, part); });
    TEGULA_NO_UNROLL
    for (int first = 0, turn = 0; first < p.rows; first += sums.parts, ++turn) {
      const int row = first + part;
      Piece<Channels> pieces[held];
      TEGULA_UNROLL
      for (int i = 0; i < held; ++i) pieces[i] = next[i];
      share_of(row + sums.parts).for_held([&](Channels at, int i) { next[i].fetch(p, at, row + sums.parts); });
      const int later = row + 2 * sums.parts;
      share_of(later).for_held([&](Channels at, int /*i*/) {
        at.prefetch(p.x, later);
        at.prefetch(p.out, later);
        if (p.has_gate()) at.prefetch(p.z, later);
      });
      take_row(p, share_of(row), row, turn % 2, pieces, dweights, weight_sums);
    }
    own.for_held([&](Channels at, int i) { at.store_floats(weight_sums, dweights[i]); });
  }

 private:
  TEGULA_DEVICE void take_row(const BackwardProblem& p, const Own& share, int row, int buffer,
                              const Piece<Channels> (&pieces)[held], Values (&dweights)[held],
                              float* weight_sums) const {
    RowSums total{};
    const auto add = [&](Channels at, const Piece<Channels>& piece) {
      total = total + RowSums{Channels::total(piece.squares(p)), Channels::total(piece.products(p, at))};
    };
    share.for_held([&](Channels at, int i) { add(at, pieces[i]); });
    share.fetch_rest(p, row, add);

    total = teams.sum(total, buffer);
    const float scale = p.scale(total.squares);
    const auto write = [&](Channels at, const Piece<Channels>& piece) {
      return piece.write_gradients(p, at, row, scale, total.products, weight_sums + sums.channels);
    };
    share.for_held([&](Channels at, int i) { dweights[i] = dweights[i] + write(at, pieces[i]); });
    share.fetch_rest(p, row, [&](Channels at, const Piece<Channels>& piece) {
      at.store_floats(weight_sums, at.load_floats(weight_sums) + write(at, piece));
    });
  }
};

int alignment(const Problem& p) {
  const auto fits = [&](const auto& view) {
    return gpu::fits(view, p.group_size) && (view.dtype == p.x.dtype || view.dtype == DType::f32);
  };
  return fits(p.weight) && fits(p.bias) ? gpu::alignment(p.group_size, p.x, p.z, p.out) : 0;
}

int alignment(const BackwardProblem& p) {
  return std::min(alignment(static_cast<const Problem&>(p)), gpu::alignment(p.group_size, p.dx, p.dz));
}

void run_forward(const Problem& p, const Resources& resources) {
  gpu::with_channels(p.x.dtype, alignment(p), [&]<class Channels>() {
    const Forward<Channels> kernel{p};
    tile::launch(kernel, {.blocks = kernel.teams.blocks(p.rows),
                          .shared_bytes = kernel.teams.template scratch_bytes<float>,
                          .stream = resources.stream,
                          .overlap_previous = true});
  });
}

template <class Body>
auto with_backward(const BackwardProblem& p, const DeviceInfo& device, std::byte* workspace, Body body) {
  return gpu::with_channels(p.x.dtype, alignment(p), [&]<class Channels>() {
    const auto with_parts = [&](auto kernel) {
      const int teams = device.multiprocessors * kernel.teams.in_block;
      kernel.sums = p.sums(std::min(p.rows, std::max(1, teams / p.groups)), workspace);
      return body(kernel);
    };
    if constexpr (Channels::width == 8) {
      using Any = Backward<Channels, Form::any>;
      const bool is_usual = !p.bias && p.group_size <= Any::threads * Any::held * Channels::width;
      if (is_usual && p.gates_input) return with_parts(Backward<ReadOnce<Channels>, Form::gated_input>{p});
      if (is_usual && p.gates_output) return with_parts(Backward<ReadOnce<Channels>, Form::gated_output>{p});
    }
    return with_parts(Backward<Channels, Form::any>{p});
  });
}

size_t backward_workspace(const BackwardProblem& p, const DeviceInfo& device) {
  return with_backward(p, device, nullptr, [](const auto& kernel) { return kernel.sums.bytes(); });
}

void run_backward(const BackwardProblem& p, const Resources& resources) {
  with_backward(p, resources.device, resources.workspace, [&](const auto& kernel) {
    tile::launch(kernel, {.blocks = kernel.teams.blocks(kernel.sums.parts),
                          .shared_bytes = 2 * kernel.teams.template scratch_bytes<RowSums>,
                          .stream = resources.stream,
                          .overlap_previous = true});
    kernel.sums.add_up_on_gpu(resources.stream);
  });
}

}  // namespace

const Kernel<Problem> forward_gpu{.name = "general", .device = DeviceKind::gpu, .run = run_forward};
const Kernel<BackwardProblem> backward_gpu{
    .name = "general", .device = DeviceKind::gpu, .workspace = backward_workspace, .run = run_backward};

}  // namespace tegula::norm
