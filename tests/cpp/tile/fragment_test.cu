// Moves between shared memory and registers. Each takes a 64 x 32 part of a 128 x 128 tile, and has no bank conflicts.
#include "tegula/math/integer.h"

#include "harness.h"

namespace tegula::tile {
namespace {

constexpr int tile_side = 128;
constexpr int part_rows = 64;
constexpr int part_columns = 32;
constexpr int part_top = 48;
constexpr int part_left = 80;
constexpr int part_size = part_rows * part_columns;

/// Where an element of the part lies in the stored tile.
constexpr int stored_index(int element, bool flip) {
  const int row = part_top + element / part_columns;
  const int column = part_left + element % part_columns;
  return flip ? column * tile_side + row : row * tile_side + column;
}

template <class T, bool Flip, int Swizzle = 128>
struct Load {
  using Element = T;
  using Tile = SharedTile<T, tile_side, tile_side, Swizzle>;
  static constexpr int threads = 2 * warp_size;
  static constexpr bool flip = Flip;

  const T* source;
  float* out;

  TEGULA_DEVICE void operator()() const {
    const Tile tile{shared_memory()};
    fill_tile<threads>(tile, source);
    const auto note = [&](int row, int column, auto value) {
      store_global(out + row * part_columns + column, to_float(value));
    };
    const auto loaded = [&](auto held) {
      load(held, flipped<Flip>(tile), part_top, part_left);
      return held;
    };
    if constexpr (sizeof(T) == 1) {
      for_each(loaded(ByteOperand<T, part_rows, part_columns, 2>{}), note);
    } else if constexpr (sizeof(T) == 2) {
      const auto held = loaded(Operand<T, part_rows, part_columns, 2>{});
      held.for_each([&](Row row, Column column) { note(row, column, held(row, column)); });
    } else {
      auto held = loaded(Accumulator<part_rows, part_columns, 2>{});
      for_each(held, note);
    }
  }
};

template <class Kernel>
class LoadTest : public KernelTest {};

using Loads = testing::Types<Load<i8, false>, Load<i8, true>, Load<bf16, false>, Load<f16, true>, Load<float, false>,
                             Load<float, true>>;
TYPED_TEST_SUITE(LoadTest, Loads);

TYPED_TEST(LoadTest, EachLaneGetsItsOwnElements) {
  using T = typename TypeParam::Element;
  const Buffer<T> source(tile_side * tile_side, [random = random_bits(1)](int) mutable {
    return from_float<T>(static_cast<float>(random() % 256) - 128);
  });
  const Buffer<float> out(part_size);
  run_without_conflicts(TypeParam{source.data(), out.data()}, {.shared_bytes = TypeParam::Tile::bytes});
  for (int i = 0; i < part_size; ++i) ASSERT_EQ(out[i], to_float(source[stored_index(i, TypeParam::flip)])) << i;
}

// 24 columns where that is allowed, so that a 16-bit store ends with half a block.
constexpr int stored_columns = round_up(24, Lanes::column_group);

template <class T, bool Flip>
struct Store {
  using Element = T;
  using Tile = SharedTile<T, tile_side, tile_side>;
  static constexpr int threads = 2 * warp_size;
  static constexpr bool flip = Flip;

  const float* source;
  T* whole;

  TEGULA_DEVICE void operator()() const {
    const Tile tile{shared_memory()};
    fill_tile<threads>(tile, whole);
    Accumulator<part_rows, stored_columns, 2> values;
    for_each(values, [&](int row, int column, float& value) { value = source[row * part_columns + column]; });
    if constexpr (Half<T>) {
      Operand<T, part_rows, stored_columns, 2> rounded;
      convert(rounded, values);
      store(flipped<Flip>(tile), rounded, part_top, part_left);
    } else {
      store(flipped<Flip>(tile), values, part_top, part_left);
    }
    drain_tile<threads>(whole, tile);
  }
};

template <class Kernel>
class StoreTest : public KernelTest {};

using Stores = testing::Types<Store<f16, false>, Store<bf16, true>, Store<float, false>, Store<float, true>>;
TYPED_TEST_SUITE(StoreTest, Stores);

TYPED_TEST(StoreTest, WritesItsPartAndNothingElse) {
  using T = typename TypeParam::Element;
  const Buffer<float> source(part_size, small_integers<float>(1));
  const Buffer<T> whole(tile_side * tile_side, [](int) { return from_float<T>(100); });
  run_without_conflicts(TypeParam{source.data(), whole.data()}, {.shared_bytes = TypeParam::Tile::bytes});
  std::vector<float> expected(whole.size(), 100);
  for (int i = 0; i < part_size; ++i) {
    if (i % part_columns < stored_columns) expected[stored_index(i, TypeParam::flip)] = source[i];
  }
  for (size_t i = 0; i < whole.size(); ++i) ASSERT_EQ(to_float(whole[i]), expected[i]) << i;
}

// Scales differ from one element to the next, and are not symmetric.
template <class T, class H, bool Flip, bool Scaled>
struct Convert {
  using Element = T;
  using Result = H;
  using Bytes = SharedTile<uint8_t, tile_side, tile_side * width_of<T> / 8>;
  static constexpr int threads = 2 * warp_size;
  static constexpr bool flip = Flip;

  const uint8_t* source;
  float* out;

  TEGULA_HOST_DEVICE static float scale(int row, int column) {
    return Scaled ? 0.013F * static_cast<float>(1 + (3 * row + column) % 37) : 1;
  }

  TEGULA_DEVICE static auto typed(Bytes bytes) {
    if constexpr (width_of<T> == 4) {
      return flipped<Flip>(NibbleTile<T, tile_side, tile_side>{bytes});
    } else {
      return flipped<Flip>(SharedTile<T, tile_side, tile_side>{bytes.base});
    }
  }

  TEGULA_DEVICE void operator()() const {
    const Bytes bytes{shared_memory()};
    fill_tile<threads>(bytes, source);
    Operand<H, part_rows, part_columns, 2> held;
    if constexpr (Scaled) {
      load_converted(held, typed(bytes), part_top, part_left, [](int row, int column) { return scale(row, column); });
    } else {
      load_converted(held, typed(bytes), part_top, part_left);
    }
    held.for_each([&](Row row, Column column) { store_global(out + row * part_columns + column, held(row, column)); });
  }
};

template <class Kernel>
class ConvertTest : public KernelTest {};

using Converts =
    testing::Types<Convert<e4m3, bf16, false, false>, Convert<e4m3, f16, true, false>, Convert<e4m3, bf16, true, true>,
                   Convert<e5m2, f16, false, false>, Convert<e5m2, bf16, false, true>,
                   Convert<e4m3fnuz, f16, true, false>, Convert<i8, f16, false, false>, Convert<i8, bf16, true, false>,
                   Convert<i8, f16, false, true>, Convert<e2m1, bf16, false, false>, Convert<e2m1, f16, true, false>,
                   Convert<e2m1, bf16, true, true>, Convert<i4, bf16, true, false>, Convert<i4, f16, false, false>,
                   Convert<i4, f16, false, true>>;
TYPED_TEST_SUITE(ConvertTest, Converts);

TYPED_TEST(ConvertTest, EqualsTheScalarConversion) {
  using T = typename TypeParam::Element;
  constexpr int width = width_of<T>;
  const Buffer<uint8_t> source(TypeParam::Bytes::bytes, random_bits(1));
  const Buffer<float> out(part_size, [](int) { return 12345; });
  run_without_conflicts(TypeParam{source.data(), out.data()}, {.shared_bytes = TypeParam::Bytes::bytes});
  for (int i = 0; i < part_size; ++i) {
    const int at = stored_index(i, TypeParam::flip);
    const float value = T::decode(source[at * width / 8] >> at * width % 8);
    const float scaled = value * TypeParam::scale(at / tile_side, at % tile_side);
    const float expected = to_float(from_float<typename TypeParam::Result>(scaled));
    ASSERT_TRUE(out[i] == expected || (std::isnan(out[i]) && std::isnan(expected))) << i << ": " << out[i];
  }
}

// out is [32 row sums][2 warps][16 column maxima], of a tile plus a value for each row and for each column.
struct Reductions {
  static constexpr int threads = 2 * warp_size;

  const float* source;  // [32][16], then [32] and [16]
  float* out;

  TEGULA_DEVICE void operator()() const {
    const SharedArray<float> terms{shared_memory()};
    if (thread_index() < 48) terms.store(thread_index(), source[512 + thread_index()]);
    sync_block();
    PerRow<32, 2> rows;
    PerColumn<16> columns;
    load(rows, terms);
    load(columns, terms.from(32));
    Accumulator<32, 16, 2> tile;
    for_each(tile, [&](Row row, Column column, float& value) {
      value = source[row * 16 + column] + rows[row] + columns[column];
    });
    fill(rows, 0);
    for_each(tile, [&](Row row, Column, float value) { rows[row] += value; });
    reduce_copies(rows, Sum{});
    reduce_columns(columns, tile, Max{});
    float* maxima = out + 32 + 16 * warp_index();
    if (holds_first_copy(rows)) for_each(rows, [&](int row, float value) { out[row] = value; });
    if (holds_first_copy(columns)) for_each(columns, [&](int column, float value) { maxima[column] = value; });
  }
};

TEST_F(KernelTest, RowsAndColumnsBroadcastAndReduce) {
  const Buffer<float> source(512 + 48, small_integers<float>(1));
  const Buffer<float> out(64);
  run(Reductions{source.data(), out.data()}, {.shared_bytes = 256});
  std::vector<float> expected(64, -100);
  std::fill_n(expected.begin(), 32, 0);
  for (int i = 0; i < 512; ++i) {
    const float value = source[i] + source[512 + i / 16] + source[544 + i % 16];
    float& most = expected[32 + i / 256 * 16 + i % 16];
    expected[i / 16] += value;
    most = std::max(most, value);
  }
  EXPECT_EQ(std::vector(out.begin(), out.end()), expected);
}

}  // namespace
}  // namespace tegula::tile
