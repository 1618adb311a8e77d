// The block transpose, and the packets and teams that layout kernels use with it.

#include "harness.h"

namespace tegula::tile {
namespace {

template <class T, int Run>
struct BlockTranspose {
  using Tile = TransposeTile<T, 16 * Run, 256 / sizeof(T), Run>;
  static constexpr int threads = 4 * warp_size;

  const T* source;
  T* out;

  TEGULA_DEVICE void operator()() const {
    const Tile tile{shared_memory()};
    fill_tile<threads>(tile, source);
    tile.template for_each_run<threads>(thread_index(), [&](int row, int column, auto run) {
      store_global(reinterpret_cast<decltype(run)*>(out + column * Tile::rows + row), run);
    });
  }
};

template <class Kernel>
class TransposeTest : public KernelTest {};

using Transposes = testing::Types<BlockTranspose<uint8_t, 16>, BlockTranspose<uint16_t, 8>, BlockTranspose<uint32_t, 4>,
                                  BlockTranspose<uint8_t, 4>, BlockTranspose<uint16_t, 4>>;
TYPED_TEST_SUITE(TransposeTest, Transposes);

TYPED_TEST(TransposeTest, TurnsTheTileWithoutBankConflicts) {
  using Tile = TypeParam::Tile;
  const Buffer<typename Tile::Element> source(Tile::rows * Tile::columns, random_bits(1));
  const Buffer<typename Tile::Element> out(source.size());
  run_without_conflicts(TypeParam{source.data(), out.data()}, {.shared_bytes = Tile::bytes});
  for (int i = 0; i < std::ssize(out); ++i)
    ASSERT_EQ(out[i], source[i % Tile::rows * Tile::columns + i / Tile::rows]) << i;
}

// Block b copies a run of bytes from b % 16 bytes into the source, to b / 16 bytes into its own row.
template <bool ByWarp>
struct PacketCopy {
  static constexpr int threads = warp_size;
  static constexpr int length = 16 * 20 + 5;
  static constexpr int pitch = 16 * 23;

  Extent source;
  std::byte* out;

  TEGULA_DEVICE void operator()() const {
    const int first = 16 * thread_index();
    const int count = first >= length ? 0 : length - first < 16 ? length - first : 16;
    const auto packet = load_packet<1, 16>(source.begin + block_index() % 16 + first, count, source);
    std::byte* target = out + block_index() * pitch + block_index() / 16 + first;
    ByWarp ? store_packets(target, packet, count) : store_packet(target, packet, count);
  }
};

template <class Kernel>
void check_packets() {
  const Buffer<std::byte> source(Kernel::length + 15, random_bits(1));
  const Buffer<std::byte> out(256 * Kernel::pitch);
  run(Kernel{{source.data(), source.data() + source.size()}, out.data()}, {.blocks = 256});
  for (int i = 0; i < std::ssize(out); ++i) {
    const int block = i / Kernel::pitch;
    const int at = i % Kernel::pitch - block / 16;
    ASSERT_EQ(out[i], at >= 0 && at < Kernel::length ? source[block % 16 + at] : std::byte{0xff}) << i;
  }
}

TEST_F(KernelTest, PacketsMoveAtEveryAlignment) { check_packets<PacketCopy<false>>(); }
TEST_F(KernelTest, PacketsOfAWarpMoveAtEveryAlignment) { check_packets<PacketCopy<true>>(); }

// Block b has teams of 2^b threads.
struct TeamSums {
  static constexpr int threads = 128;

  const int* source;
  int* out;

  TEGULA_DEVICE void operator()() const {
    const int own = load_global(source + thread_index());
    const int sum = reduce_team(own, 1 << block_index(), SharedArray<int>{shared_memory()}, Sum{});
    store_global(out + block_index() * threads + thread_index(), sum);
  }
};

TEST_F(KernelTest, TeamsOfEverySizeReduce) {
  const Buffer<int> source(128, [](int i) { return i * i; });
  const Buffer<int> out(8 * 128);
  run(TeamSums{source.data(), out.data()}, {.blocks = 8, .shared_bytes = 16});
  for (int i = 0; i < std::ssize(out); ++i) {
    const int size = 1 << i / 128;
    int sum = 0;
    for (const int value : source.subspan(i % 128 / size * size, size)) sum += value;
    ASSERT_EQ(out[i], sum) << i;
  }
}

}  // namespace
}  // namespace tegula::tile
