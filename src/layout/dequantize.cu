// Dequantization on a GPU.
#include "tegula/tile/transpose.h"

#include "layout/cells.h"

namespace tegula::layout {
namespace {

/// What a kernel does to get values.
struct Decoder {
  Memory codes;
  Format code_format;
  Format value_format;
  Scales scales;

  explicit Decoder(const Scaled& problem)
      : codes(problem.codes),
        code_format(problem.code_format),
        value_format(problem.value_format),
        scales(problem.scales) {}

  /// The first `count` of `Length` codes. Those of 4 bits fill half of the packet.
  template <int Length>
  [[nodiscard]] TEGULA_DEVICE Packet<Length> load(int64_t offset, int count) const {
    if (width(code_format) == 8) return tile::load_packet<1, Length>(codes.origin + offset, count, extent_of(codes));
    constexpr int bytes = std::max(Length / 2, 4);
    const auto half = tile::load_packet<1, bytes>(codes.origin + offset, count / 2, extent_of(codes));
    return tile::join_elements<4, Length / 4>([&](int i) { return i < bytes / 4 ? half[i] : 0; });
  }

  template <int Size, int Length>
  [[nodiscard]] TEGULA_DEVICE Packet<Size * Length> values(const Packet<Length>& packet, float scale) const {
    auto floats =
        width(code_format) == 8 ? decode<8, Length>(code_format, packet) : decode<4, Length>(code_format, packet);
    TEGULA_UNROLL
    for (float& value : floats) value *= scale;
    return encode<8 * Size, Length>(value_format, floats);
  }
};

/// Whole, aligned groups. A piece is 16 bytes of values.
template <int Size>
struct DequantizeGroups {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = 8;
  static constexpr int length = 16 / Size;
  static constexpr int depth = 2;

  std::byte* target;
  Decoder decoder;
  Groups groups;

  [[nodiscard]] TEGULA_DEVICE Packet<length> load(const std::byte* codes) const {
    if (width(decoder.code_format) == 8) return tile::load_aligned<length>(codes);
    return {tile::load_global(reinterpret_cast<const tile::Unsigned<length / 2>*>(codes))};
  }

  TEGULA_DEVICE void operator()() const {
    Groups::Piece pieces[depth];
    TEGULA_UNROLL
    for (int i = 0; i < depth; ++i)
      pieces[i] = groups.piece((tile::block_index() * depth + i) * threads + tile::thread_index());
    follow_previous_grid();

    Packet<length> packets[depth];
    std::array<int64_t, depth> offsets;
    TEGULA_UNROLL
    for (int i = 0; i < depth; ++i) {
      packets[i] = load(decoder.codes.origin + pieces[i].codes);
      offsets[i] = pieces[i].scale;
    }
    const auto scales = decoder.scales.read(offsets);
    TEGULA_UNROLL
    for (int i = 0; i < depth; ++i) {
      const auto values = decoder.values<Size, length>(packets[i], scales[i]);
      if (pieces[i].exists) tile::store_global(reinterpret_cast<Packet<16>*>(target + pieces[i].values), values);
    }
  }
};

/// A team for each cell. A piece is 16 bytes of values.
template <int Size>
struct DequantizeRows {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = 5;
  static constexpr int length = 16 / Size;
  static constexpr int depth = thread_share / length;

  std::byte* target;
  Decoder decoder;
  Cells cells;

  TEGULA_DEVICE void store(const Cells::Piece& piece, Packet<16> packet) const {
    if (cells.value_step() == Size) return tile::store_packets<Size>(target + piece.values, packet, piece.count * Size);
    TEGULA_UNROLL
    for (int i = 0; i < length; ++i) {
      const auto element = static_cast<tile::Unsigned<Size>>(packet[i * Size / 4] >> (i * Size % 4 * 8));
      std::byte* place = target + piece.values + i * cells.value_step();
      if (i < piece.count) tile::store_global(reinterpret_cast<tile::Unsigned<Size>*>(place), element);
    }
  }

  TEGULA_DEVICE void operator()() const {
    const Cells::Cell cell = cells.cell();
    follow_previous_grid();
    TEGULA_NO_UNROLL
    for (int step = 0; step < cells.steps(); step += depth) {
      Cells::Piece pieces[depth];
      Packet<length> packets[depth];
      TEGULA_UNROLL
      for (int i = 0; i < depth; ++i) {
        pieces[i] = cells.piece<length>(cell, step + i);
        packets[i] = decoder.load<length>(pieces[i].codes, pieces[i].count);
      }

      // Only now, so that the codes are on their way while this waits.
      const float scale = decoder.scales.read(cell.scale);
      TEGULA_UNROLL
      for (int i = 0; i < depth; ++i) {
        if (step + i < cells.steps()) store(pieces[i], decoder.values<Size, length>(packets[i], scale));
      }
    }
  }
};

/// A block for each tile. Values go into shared memory along the rows, and come out down the columns.
template <int Size>
struct DequantizeTransposed {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = 5;
  static constexpr int row_pieces = Tiles::columns / thread_share;
  static constexpr int depth = 2;
  using Stage = tile::TransposeTile<tile::Unsigned<Size>, depth * threads / row_pieces, Tiles::columns>;

  std::byte* target;
  Decoder decoder;
  Tiles tiles;

  TEGULA_DEVICE void load(Stage stage, const Tiles::Tile& own) const {
    const int column = tile::thread_index() % row_pieces * thread_share;
    const int count = std::max(0, std::min(own.columns - column, int{thread_share}));
    const auto row_of = [](int i) { return (i * threads + tile::thread_index()) / row_pieces; };
    Packet<thread_share> packets[depth];
    std::array<int64_t, depth> offsets;
    TEGULA_UNROLL
    for (int i = 0; i < depth; ++i) {
      const int64_t offset = own.codes + row_of(i) * tiles.code_row() + code_offset(decoder.code_format, column);
      packets[i] = decoder.load<thread_share>(offset, row_of(i) < own.rows ? count : 0);
      offsets[i] = tiles.scale(own, row_of(i), column);
    }
    const auto scales = decoder.scales.read(offsets);
    TEGULA_UNROLL
    for (int i = 0; i < depth; ++i) {
      stage.store(row_of(i), column, decoder.values<Size, thread_share>(packets[i], scales[i]));
    }
  }

  TEGULA_DEVICE void operator()() const {
    const Tiles::Tile own = tiles.tile();
    const Stage stage{tile::shared_memory()};
    follow_previous_grid();
    load(stage, own);
    tile::sync_block();
    stage.template for_each_run<threads>(tile::thread_index(), [&](int row, int column, Packet<16> packet) {
      const int bytes = column < own.columns ? std::max(0, std::min((own.rows - row) * Size, 16)) : 0;
      tile::store_packets<Size>(target + own.values + column * tiles.value_column() + row * Size, packet, bytes);
    });
  }
};

bool groups_supports(const Dequantize& problem, const DeviceInfo& /*device*/) { return Groups::suit(problem); }

void run_groups(const Dequantize& problem, const Resources& resources) {
  with_value_size(problem, [&]<int Size>() {
    using Body = DequantizeGroups<Size>;
    const Groups groups(problem, Body::length);
    launch(Body{problem.values.origin, Decoder(problem), groups}, ceil_div(groups.count(), Body::depth * Body::threads),
           0, resources);
  });
}

// It takes two lanes to fill a sector.
Cells cells_of(const Scaled& problem) {
  return {problem, 512, problem.value_size() == 2 ? DequantizeRows<2>::length : DequantizeRows<4>::length, 2};
}

bool rows_supports(const Dequantize& problem, const DeviceInfo& /*device*/) { return cells_of(problem).is_countable(); }

void run_rows(const Dequantize& problem, const Resources& resources) {
  const Cells cells = cells_of(problem);
  with_value_size(problem, [&]<int Size>() {
    launch(DequantizeRows<Size>{problem.values.origin, Decoder(problem), cells}, cells.blocks(), 0, resources);
  });
}

bool transposed_supports(const Dequantize& problem, const DeviceInfo& /*device*/) { return Tiles::suit(problem); }

void run_transposed(const Dequantize& problem, const Resources& resources) {
  with_value_size(problem, [&]<int Size>() {
    using Body = DequantizeTransposed<Size>;
    const Body kernel{problem.values.origin, Decoder(problem), {problem, Body::Stage::rows}};
    launch(kernel, kernel.tiles.blocks(), Body::Stage::bytes, resources);
  });
}

}  // namespace

const Kernel<Dequantize> dequantize_groups{
    .name = "groups", .device = DeviceKind::gpu, .supports = groups_supports, .run = run_groups};

const Kernel<Dequantize> dequantize_transposed{
    .name = "transposed", .device = DeviceKind::gpu, .supports = transposed_supports, .run = run_transposed};

const Kernel<Dequantize> dequantize_rows{
    .name = "rows", .device = DeviceKind::gpu, .supports = rows_supports, .run = run_rows};

}  // namespace tegula::layout
