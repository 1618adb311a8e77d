// TMA loads, stores and multicast, and the ring of stages that they fill.
#include "harness.h"

namespace tegula::tile {
namespace {

// TMA and the threads each move the tile one way, so both must agree on the swizzle.
template <class T, int Swizzle>
struct TmaTrip {
  using Element = T;
  using Tile = SharedTile<T, 16, 256 / sizeof(T), Swizzle>;
  static constexpr int threads = 64;
  static constexpr int left = 16 / sizeof(T);

  TmaView<Tile, 3> source;  // [rows, 2, columns]
  TmaView<Tile, 3> target;
  const T* fresh;
  T* seen;

  TEGULA_DEVICE void operator()() const {
    const Tile loaded{shared_memory()};
    const Tile stored{loaded.base + Tile::bytes};
    const Barrier landed{stored.base + Tile::bytes};
    if (thread_index() == 0) landed.init(1);
    fill_tile<threads>(stored, fresh);
    if (warp_index() == 1 && elect_lane()) {
      source.prefetch_descriptor();
      tma_prefetch(source, {0, 1, 0});
      landed.arrive_and_expect(Tile::bytes);
      tma_load(loaded, source, {-2, 1, left}, landed, Reuse::none);
      tma_store(target, {3, 1, left}, stored);
      commit_stores();
      wait_stores_read();
    }
    landed.wait(0);
    drain_tile<threads>(seen, loaded);
  }
};

template <class Kernel>
class TmaTest : public KernelTest {};

using Trips =
    testing::Types<TmaTrip<uint8_t, 128>, TmaTrip<uint16_t, 64>, TmaTrip<uint32_t, 32>, TmaTrip<uint16_t, 16>>;
TYPED_TEST_SUITE(TmaTest, Trips);

TYPED_TEST(TmaTest, LoadsZerosAndDropsStoresOutsideTheTensor) {
  using T = typename TypeParam::Element;
  using Tile = typename TypeParam::Tile;
  constexpr int rows = 11;
  constexpr int pitch = Tile::columns;
  constexpr int left = TypeParam::left;
  constexpr int columns = pitch - 3 * left;
  const Buffer<T> source(rows * 2 * pitch, random_bits(1));
  const Buffer<T> target(source.size());
  const Buffer<T> fresh(16 * pitch, random_bits(2));
  const Buffer<T> seen(fresh.size());
  const auto view = [](const T* data) {
    return TmaView<Tile, 3>({data, {rows, 2, columns}, {2 * pitch, pitch, 1}}, 0);
  };
  run(TypeParam{view(source.data()), view(target.data()), fresh.data(), seen.data()},
      {.shared_bytes = 2 * Tile::bytes + Barrier::bytes});

  for (int i = 0; i < 16 * pitch; ++i) {
    const int row = i / pitch - 2;
    const int column = i % pitch + left;
    ASSERT_EQ(seen[i], row >= 0 && row < rows && column < columns ? source[(2 * row + 1) * pitch + column] : 0) << i;
  }
  for (int i = 0; i < std::ssize(target); ++i) {
    const int row = i / pitch / 2;
    const int column = i % pitch;
    const bool written = i / pitch % 2 == 1 && row >= 3 && column >= left && column < columns;
    ASSERT_EQ(target[i], written ? fresh[(row - 3) * pitch + column - left] : static_cast<T>(-1)) << i;
  }
}

struct TmaAddition {
  using Tile = SharedTile<bf16, 8, 64>;
  static constexpr int threads = warp_size;

  TmaView<Tile, 2> target;
  const bf16* terms;

  TEGULA_DEVICE void operator()() const {
    const Tile tile{shared_memory()};
    fill_tile<threads>(tile, terms);
    if (!elect_lane()) return;
    tma_add(target, {2, 0}, tile);
    commit_stores();
    wait_stores_read();
  }
};

TEST_F(KernelTest, TmaAddsInsideTheTensor) {
  const Buffer<bf16> before(8 * 64, small_integers<bf16>(1));
  const Buffer<bf16> sums(8 * 64, small_integers<bf16>(1));
  const Buffer<bf16> terms(8 * 64, small_integers<bf16>(2));
  run(TmaAddition{{{sums.data(), {8, 40}, {64, 1}}, 0}, terms.data()}, {.shared_bytes = TmaAddition::Tile::bytes});
  for (int i = 0; i < 8 * 64; ++i) {
    const float term = i >= 2 * 64 && i % 64 < 40 ? to_float(terms[i - 2 * 64]) : 0;
    ASSERT_EQ(to_float(sums[i]), to_float(before[i]) + term) << i;
  }
}

TEST_F(KernelTest, TmaViewsRefuseWhatTmaCannotMove) {
  using View = TmaView<SharedTile<int, 8, 8>, 2>;
  const Buffer<int> data(256);
  EXPECT_THROW(View({data.data(), {8, 8}, {8, 1}}, 1), InvalidArgument);
  EXPECT_THROW(View({data.data(), {8, 8}, {16, 2}}, 0), InvalidArgument);
  EXPECT_THROW(View({data.data(), {8, 7}, {7, 1}}, 0), DeviceError);
  EXPECT_THROW(View({data.data(), {0, 8}, {8, 1}}, 0), DeviceError);
  EXPECT_THROW(View({data.data() + 1, {8, 8}, {8, 1}}, 0), DeviceError);
}

// Each block of a pair loads half of a tile for both, twice over into one stage.
struct Multicast {
  using Tile = SharedTile<uint32_t, 16, 64>;
  using Part = SharedTile<uint32_t, 8, 64>;
  static constexpr int threads = 32;

  TmaView<Part, 2> source;
  uint32_t* out;

  TEGULA_DEVICE void operator()() const {
    const Tile tile{shared_memory()};
    const Barrier landed{tile.base + Tile::bytes};
    const Barrier freed{landed.address + Barrier::bytes};
    if (thread_index() == 0) {
      landed.init(1);
      freed.init(2 * threads);
      fence_shared_for_async();
    }
    sync_cluster();
    for (int turn = 0; turn < 2; ++turn) {
      freed.wait(turn ^ 1);
      if (elect_lane()) {
        landed.arrive_and_expect(Tile::bytes);
        const int row = 32 * turn + 8 * block_index();
        tma_multicast(tile.part<8, 64>(8 * cluster_rank(), 0), source, {row, 0}, landed, 0b11);
      }
      landed.wait(turn);
      drain_tile<threads>(out + (4 * turn + block_index()) * 16 * 64, tile);
      for (int rank = 0; rank < 2; ++rank) freed.release_in_block(rank);
    }
    sync_cluster();
  }
};

TEST_F(KernelTest, MulticastReachesEachBlockOfItsCluster) {
  constexpr int tile = 16 * 64;
  const Buffer<uint32_t> source(4 * tile, random_bits(1));
  const Buffer<uint32_t> out(8 * tile);
  run(Multicast{{{source.data(), {64, 64}, {64, 1}}, 0}, out.data()},
      {.blocks = 4, .shared_bytes = Multicast::Tile::bytes + 2 * Barrier::bytes, .cluster = 2});
  for (int i = 0; i < 8 * tile; ++i) ASSERT_EQ(out[i], source[i / tile / 2 * tile + i % tile]) << i;
}

// The barrier is looked at before its load starts, and then polled.
struct Poll {
  static constexpr int threads = warp_size;

  const int* source;
  int* out;

  TEGULA_DEVICE void operator()() const {
    const SharedArray<int> words{shared_memory()};
    const Barrier landed{words.at(threads)};
    if (thread_index() == 0) landed.init(1);
    fence_shared_for_async();
    sync_block();
    const bool too_early = landed.is_over(0);
    sync_block();
    if (elect_lane()) {
      landed.arrive_and_expect(4 * threads);
      bulk_load(words.base, source, 4 * threads, landed);
    }
    while (!landed.is_over(0)) {
    }
    store_global(out + thread_index(), too_early ? 0 : words.load(thread_index()));
  }
};

TEST_F(KernelTest, APolledPhaseIsOverOnceItsLoadHasLanded) {
  const Buffer<int> source(warp_size, random_bits(1));
  const Buffer<int> out(warp_size);
  run(Poll{source.data(), out.data()}, {.shared_bytes = 256});
  EXPECT_TRUE(std::ranges::equal(out, source));
}

// One warp loads rows into a ring, and two keep running sums of them, which leave by bulk stores.
template <bool ArriveByWarp>
struct Ring {
  static constexpr int width = 2 * warp_size;
  static constexpr int threads = width + warp_size;
  static constexpr int stages = 3;
  static constexpr int rows = 10;
  static constexpr int row_bytes = 4 * width;

  const int* source;
  int* out;

  TEGULA_DEVICE void operator()() const {
    const SharedArray<int> ring{shared_memory()};
    const SharedArray<int> sums = ring.from(stages * width);
    const StageBarriers full{sums.at(width)};
    const StageBarriers empty{full.base + stages * Barrier::bytes};
    const int own = thread_index();
    if (own == 0) {
      full.init(stages, 1);
      empty.init(stages, ArriveByWarp ? 2 : width);
      fence_shared_for_async();
    }
    sync_block();

    Cursor cursor;
    for (int row = 0; own == width && row < rows; ++row, cursor.advance(stages)) {
      empty.wait_previous_turn(cursor);
      prefetch_bytes(source + row * width, row_bytes);
      full[cursor].expect(row_bytes);
      bulk_load(ring.at(cursor.stage * width), source + row * width, row_bytes, full[cursor]);
      full[cursor].arrive();
    }
    for (int row = 0, sum = 0; own < width && row < rows; ++row, cursor.advance(stages)) {
      full.wait(cursor);
      sum += ring.load(cursor.stage * width + own);
      ArriveByWarp ? empty[cursor].arrive_warp() : empty[cursor].arrive();
      sync_threads(1, width);
      sums.store(own, sum);
      fence_shared_for_async();
      sync_threads(1, width);
      if (own == 0) {
        bulk_store(out + row * width, sums.base, row_bytes);
        commit_stores();
        wait_stores();
      }
    }
  }
};

template <class Ring>
void check_ring() {
  const Buffer<int> source(Ring::rows * Ring::width, [](int i) { return i * i % 1000; });
  const Buffer<int> out(source.size());
  run(Ring{source.data(), out.data()}, {.shared_bytes = 2048});
  for (int i = 0; i < std::ssize(out); ++i) {
    ASSERT_EQ(out[i], source[i] + (i >= Ring::width ? out[i - Ring::width] : 0)) << i;
  }
}

TEST_F(KernelTest, StagesAreFreedByEachThread) { check_ring<Ring<false>>(); }
TEST_F(KernelTest, StagesAreFreedByEachWarp) { check_ring<Ring<true>>(); }

}  // namespace
}  // namespace tegula::tile
