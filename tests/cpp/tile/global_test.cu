// Views, windows and maps.
#include "harness.h"

namespace tegula::tile {
namespace {

// Block b copies the 8 x 8 window at row 2 and column 3 of matrix b, and stores a negated copy one place further on.
struct WindowWalk {
  static constexpr int threads = 64;

  GlobalView<const int, 3> source;  // [rows, matrices, columns]
  GlobalView<int, 3> target;
  int* seen;

  TEGULA_DEVICE void operator()() const {
    const Window<const int> from = source.window({1, block_index(), 1}, 0).moved(9, 9).moved(-8, -7);
    const Window<int> to = target.window({3, block_index(), 4}, 0);
    TileMap<8, 8, threads>::for_each(thread_index(), [&](int row, int column, int) {
      const int value = from.load(row, column, 1000);
      store_global(seen + (block_index() * 8 + row) * 8 + column, value);
      to.store(row, column, -value);
    });
  }
};

TEST_F(KernelTest, WindowsMoveAndStopAtTheEdges) {
  constexpr int rows = 7;
  constexpr int matrices = 2;
  constexpr int columns = 9;
  constexpr int pitch = 11;
  const Buffer<int> source(rows * matrices * pitch, [](int i) { return i; });
  const Buffer<int> target(source.size());
  const Buffer<int> seen(3 * 64);
  const std::array<int64_t, 3> sizes{rows, matrices, columns};
  const std::array<int64_t, 3> strides{matrices * pitch, pitch, 1};
  run(WindowWalk{{source.data(), sizes, strides}, {target.data(), sizes, strides}, seen.data()}, {.blocks = 3});

  const auto at = [](int row, int matrix, int column) { return (row * matrices + matrix) * pitch + column; };
  for (int i = 0; i < 3 * 64; ++i) {
    const int matrix = i / 64;
    const int row = i / 8 % 8 + 2;
    const int column = i % 8 + 3;
    ASSERT_EQ(seen[i], matrix < matrices && row < rows && column < columns ? at(row, matrix, column) : 1000) << i;
  }
  for (int i = 0; i < std::ssize(target); ++i) {
    const int row = i / pitch / matrices;
    const int matrix = i / pitch % matrices;
    const int column = i % pitch;
    ASSERT_EQ(target[i], row >= 3 && column >= 4 && column < columns ? -at(row - 1, matrix, column - 1) : -1) << i;
  }
}

TEST(GlobalViewTest, OffsetsAndSizesPassThirtyTwoBits) {
  constexpr int64_t large = int64_t{1} << 33;
  const GlobalView<char, 2> view{std::bit_cast<char*>(int64_t{64}), {large, large}, {16, 1}};
  const Window<char> window = view.window({large - 5, 7});
  EXPECT_EQ(std::bit_cast<int64_t>(window.corner), 64 + (large - 5) * 16 + 7);
  EXPECT_EQ(window.rows, 5);
  EXPECT_EQ(window.columns, INT32_MAX);
  EXPECT_FALSE(view.window({1, 2 * large}).columns > 0);
}

TEST(GlobalViewTest, KnowsWhatTmaTakes) {
  alignas(16) const float data[4] = {};
  using View = GlobalTensor<float, 2>;
  EXPECT_TRUE((View{data, {3, 5}, {8, 1}}.suits_tma()));
  EXPECT_TRUE((View{data, {1, 5}, {5, 1}}.suits_tma()));
  EXPECT_FALSE((View{data, {3, 5}, {5, 1}}.suits_tma()));
  EXPECT_FALSE((View{data, {3, 5}, {16, 2}}.suits_tma()));
  EXPECT_FALSE((View{data, {0, 5}, {8, 1}}.suits_tma()));
  EXPECT_FALSE((View{data + 1, {3, 5}, {8, 1}}.suits_tma()));
}

// Three warps share four blocks of 8 x 20, and the lanes of a warp share its block's pieces of 2 x 2.
template <Major Order>
struct Deal {
  static constexpr int threads = 3 * warp_size;

  int* owners;  // [16][40]

  TEGULA_DEVICE void operator()() const {
    const int warp = warp_index();
    TileMap<16, 40, 3, 8, 20, Order>::for_each(warp, [&](int top, int left, int) {
      TileMap<8, 20, warp_size, 2, 2, Order>::for_each(thread_index(), [&](int row, int column, int turn) {
        store_global(owners + (top + row) * 40 + left + column, (warp * 2 + turn) * warp_size + lane_index());
      });
    });
  }
};

template <Major Order>
void check_deal() {
  const Buffer<int> owners(16 * 40);
  run(Deal<Order>{owners.data()});
  for (int row = 0; row < 16; ++row) {
    for (int column = 0; column < 40; ++column) {
      const int block = Order == Major::row ? row / 8 * 2 + column / 20 : column / 20 * 2 + row / 8;
      const int piece = Order == Major::row ? row % 8 / 2 * 10 + column % 20 / 2 : column % 20 / 2 * 4 + row % 8 / 2;
      const int expected = row % 2 == 0 && column % 2 == 0 ? block % 3 * 2 * warp_size + piece : -1;
      ASSERT_EQ(owners[row * 40 + column], expected) << row << ", " << column;
    }
  }
}

TEST_F(KernelTest, MapsDealRowMajor) { check_deal<Major::row>(); }
TEST_F(KernelTest, MapsDealColumnMajor) { check_deal<Major::column>(); }

}  // namespace
}  // namespace tegula::tile
