// Quantization of any tensor on a GPU. Where one block of threads can see all the values that share a scale, a single
// pass measures and encodes them. Else one pass gathers the largest magnitudes in the workspace, and a second applies
// their scales.
#include <numeric>
#include <utility>

#include "tegula/tile/copy.h"
#include "tegula/tile/team.h"
#include "tegula/tile/transpose.h"

#include "layout/encoder.h"

namespace tegula::layout {
namespace {

/// A team for each cell. A thread keeps its last piece in registers, and finds any others in the cache again.
template <int Size>
struct QuantizeRows {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = 4;

  Memory source;
  Format format;
  Encoder encoder;
  Cells cells;

  [[nodiscard]] TEGULA_DEVICE Values load(const Cells::Piece& piece) const {
    return decode<8 * Size, thread_share>(
        format, tile::load_packet<Size, thread_share>(source.origin + piece.values, piece.count, extent_of(source),
                                                      cells.value_step()));
  }

  TEGULA_DEVICE void operator()() const {
    const Cells::Cell cell = cells.cell();
    follow_previous_grid();

    int step = encoder.pass == Pass::apply ? cells.steps() - 1 : 0;
    int32_t largest = 0;
    Cells::Piece piece;
    Values values;
    TEGULA_NO_UNROLL
    while (true) {
      piece = cells.piece<thread_share>(cell, step);
      values = load(piece);
      largest = largest_of(values, largest);
      if (step == cells.steps() - 1) break;
      ++step;
    }
    if (encoder.pass != Pass::apply) {
      largest = tile::reduce_team(largest, cells.team(), {tile::shared_memory()}, tile::Max{});
    }
    const Unscale unscale(encoder.settle(cell.scale, largest, cell.member == 0 && cell.rows > 0));
    if (encoder.pass == Pass::measure) return;

    TEGULA_NO_UNROLL
    while (true) {
      encoder.store(piece.codes, values, piece.count, unscale);
      if (step == 0) break;
      piece = cells.piece<thread_share>(cell, --step);
      values = load(piece);
    }
  }
};

/// A block for each square tile, which it holds in shared memory as the values lie: a row there is a column of codes.
template <int Size>
struct QuantizeTransposed {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = 4;
  static constexpr int side = Tiles::columns;
  using Element = tile::Unsigned<Size>;
  using Stage = tile::TransposeTile<Element, side, side, thread_share>;

  Memory source;
  Format format;
  Encoder encoder;
  int team;  ///< Neighbouring threads whose pieces share a scale; all of them, if the whole tile does.
  Tiles tiles;

  TEGULA_DEVICE void load(Stage stage, const Tiles::Tile& own) const {
    const tile::Window<const Element> window{reinterpret_cast<const Element*>(source.origin + own.values),
                                             tiles.value_column() / Size, own.columns, own.rows};
    if (tile::misalignment(window.corner, 16) == 0 && tiles.value_column() % 16 == 0) {
      tile::load_async<threads, 16, 256>(stage, window, tile::thread_index());
      tile::commit_copies();
      tile::wait_copies();
      return;
    }
    constexpr int length = 32 / Size;
    TEGULA_NO_UNROLL
    for (int first = tile::thread_index() * length; first < side * side; first += threads * length) {
      const int row = first / side;
      const int column = first % side;
      const auto packet = tile::load_packet<Size, length>(reinterpret_cast<const std::byte*>(window.at(row, column)),
                                                          window.inside(row, column, length), extent_of(source));
      stage.store(row, column, packet);
    }
  }

  TEGULA_DEVICE void operator()() const {
    const int thread = tile::thread_index();
    const Tiles::Tile own = tiles.tile();
    const Stage stage{tile::shared_memory()};
    const tile::SharedArray<int32_t> scratch{stage.base + Stage::bytes};
    follow_previous_grid();
    load(stage, own);
    tile::sync_block();

    float scale = 1;
    if (team == threads) {
      int32_t largest = 0;
      if (encoder.pass != Pass::apply) {
        for (int offset = 16 * thread; offset < Stage::bytes; offset += 16 * threads) {
          const auto values = decode<8 * Size, 16 / Size>(format, tile::load_shared<Packet<16>>(stage.base + offset));
          largest = largest_of(values, largest);
        }
        largest = tile::reduce_team(largest, threads, scratch, tile::Max{});
      }
      scale = encoder.settle(tiles.scale(own, 0, 0), largest, thread == 0);
      if (encoder.pass == Pass::measure) return;
    }

    stage.template for_each_run<threads>(thread, [&](int column, int row, Packet<thread_share * Size> packet) {
      const Values values = decode<8 * Size, thread_share>(format, packet);
      const int count = row < own.rows ? std::max(0, std::min(own.columns - column, int{thread_share})) : 0;
      if (team != threads) {
        const int32_t largest = tile::reduce_neighbours(largest_of(values, 0), team, tile::Max{});
        scale = encoder.settle(tiles.scale(own, row, column), largest, count > 0 && (thread & (team - 1)) == 0);
        if (encoder.pass == Pass::measure) return;
      }
      encoder.store(own.codes + row * tiles.code_row() + code_offset(encoder.format, column), values, count,
                    Unscale(scale));
    });
  }
};

struct ChooseScales {
  static constexpr int threads = block_threads;

  const int32_t* largest;
  Scales scales;
  Offsets<1> offsets;

  TEGULA_DEVICE void operator()() const {
    const int64_t index = int64_t{tile::block_index()} * threads + tile::thread_index();
    follow_previous_grid();
    if (index < offsets.count) scales.choose(offsets(static_cast<int>(index))[0], tile::load_global(largest + index));
  }
};

/// `launch_pass(problem, pass)` runs a kernel.
template <class LaunchPass>
void run_passes(const Quantize& problem, bool single, const Resources& resources, LaunchPass launch_pass) {
  if (problem.given_scales || single) return launch_pass(problem, problem.given_scales ? Pass::apply : Pass::single);

  // The same problem, with a dense array of largest magnitudes in place of the scales.
  Quantize measuring = problem;
  measuring.scales.data = resources.workspace;
  ChooseScales choose{reinterpret_cast<const int32_t*>(resources.workspace), problem.scales};
  const auto redirect = [&](Scaled::Axis& axis) {
    const int64_t dense = axis.is_one_block() ? 0 : choose.offsets.count * int64_t{sizeof(int32_t)};
    choose.offsets.append(axis.blocks(), {std::exchange(axis.scales, dense)});
  };
  redirect(measuring.columns);
  redirect(measuring.rows);
  std::for_each_n(measuring.batch_axis, measuring.batch_rank, redirect);

  tile::clear_memory(resources.workspace, problem.scale_count() * sizeof(int32_t), resources.stream);
  launch_pass(measuring, Pass::measure);
  launch(choose, ceil_div(choose.offsets.count, ChooseScales::threads), 0, resources);
  launch_pass(problem, Pass::apply);
}

template <bool (*IsSingle)(const Scaled&, const DeviceInfo&)>
size_t workspace(const Quantize& problem, const DeviceInfo& device) {
  return problem.given_scales || IsSingle(problem, device) ? 0 : problem.scale_count() * sizeof(int32_t);
}

// A team reads a large block twice, so it must stay in L2, and there must be enough of them to fill the device.
bool rows_take_one_pass(const Scaled& problem, const DeviceInfo& device) {
  const int64_t most = problem.scale_count() >= device.multiprocessors ? 128 * 1024 : 16 * 1024;
  return !problem.matrices_share_scale() && problem.rows.block * problem.columns.block <= most;
}

// Cells are whole blocks in a single pass. Measuring takes large ones, since each ends in an atomic.
Cells cells_of(const Scaled& problem, Pass pass) {
  const int64_t volume = pass == Pass::single    ? problem.rows.block * problem.columns.block
                         : pass == Pass::measure ? 16 * 1024
                                                 : 512;
  return {problem, volume, thread_share};
}

bool rows_supports(const Quantize& problem, const DeviceInfo& /*device*/) {
  return cells_of(problem, Pass::apply).is_countable();
}

void run_rows(const Quantize& whole, const Resources& resources) {
  run_passes(whole, rows_take_one_pass(whole, resources.device), resources, [&](const Scaled& problem, Pass pass) {
    if (pass == Pass::apply && !whole.given_scales && Groups::suit(problem)) {
      launch_groups(problem, pass, resources);
      return;
    }
    const Cells cells = cells_of(problem, pass);
    with_value_size(problem, [&]<int Size>() {
      launch(QuantizeRows<Size>{problem.values, problem.value_format, {problem, pass}, cells}, cells.blocks(),
             scratch_bytes, resources);
    });
  });
}

int transposed_team(const Scaled& problem) {
  const auto shared_length = [](const Scaled::Axis& axis) {
    return axis.is_one_block() ? Tiles::columns : static_cast<int>(std::gcd(axis.block, Tiles::columns));
  };
  const int columns = shared_length(problem.columns);
  return columns == Tiles::columns && shared_length(problem.rows) == Tiles::columns ? block_threads
                                                                                    : columns / thread_share;
}

bool tiles_take_one_pass(const Scaled& problem, const DeviceInfo& /*device*/) {
  const int team = transposed_team(problem);
  return !problem.matrices_share_scale() && problem.rows.block <= (team == block_threads ? Tiles::columns : 1) &&
         problem.columns.block <= std::min(team * thread_share, Tiles::columns);
}

bool transposed_supports(const Quantize& problem, const DeviceInfo& device) {
  bool fits = false;
  with_value_size(problem, [&]<int Size>() {
    fits = QuantizeTransposed<Size>::Stage::bytes + scratch_bytes <= device.shared_bytes;
  });
  return fits && Tiles::suit(problem) && problem.scale_count() <= Divider::most;
}

void run_transposed(const Quantize& whole, const Resources& resources) {
  run_passes(whole, tiles_take_one_pass(whole, resources.device), resources, [&](const Scaled& problem, Pass pass) {
    with_value_size(problem, [&]<int Size>() {
      using Body = QuantizeTransposed<Size>;
      const Body kernel{
          problem.values, problem.value_format, {problem, pass}, transposed_team(problem), {problem, Body::side}};
      launch(kernel, kernel.tiles.blocks(), Body::Stage::bytes + scratch_bytes, resources);
    });
  });
}

}  // namespace

const Kernel<Quantize> quantize_transposed{.name = "transposed",
                                           .device = DeviceKind::gpu,
                                           .supports = transposed_supports,
                                           .workspace = workspace<tiles_take_one_pass>,
                                           .run = run_transposed};

const Kernel<Quantize> quantize_rows{.name = "rows",
                                     .device = DeviceKind::gpu,
                                     .supports = rows_supports,
                                     .workspace = workspace<rows_take_one_pass>,
                                     .run = run_rows};

}  // namespace tegula::layout
