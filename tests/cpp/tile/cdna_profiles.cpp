// Runs the portable tests on one of the host target's CDNA profiles, and holds the profile to the published lane maps.
#include <string_view>

#include "harness.h"

namespace tegula::tile {
namespace {

// The raw instructions. Row m of a is (m, 1, 0, ...) and row n of b is (16, n, 0, ...), so a sum is 16 m + n.
struct RawInstructions {
  static constexpr int threads = warp_size;

  Vector<float, 4>* sums;
  Vector<uint32_t, 2>* turned;

  void operator()() const {
    const int lane = lane_index();
    const auto row = static_cast<float>(lane % 16);
    const uint32_t a[] = {lane < 16 ? pack<f16>(row, 1) : 0, 0};
    const uint32_t b[] = {lane < 16 ? pack<f16>(16, row) : 0, 0};
    sums[lane] = {};
    arch::mfma_16x16x16<f16>(sums[lane].values, a, b);

    const SharedArray<uint16_t> elements{shared_memory()};
    for (int i = 0; i < 4; ++i) elements.store(4 * lane + i, 4 * lane + i);
    if (arch::chip().has_transposing_load) turned[lane] = arch::load_transposing(elements.at(4 * lane));
  }
};

TEST(CdnaProfile, FollowsThePublishedMaps) {
  const Buffer<Vector<float, 4>> sums(warp_size);
  const Buffer<Vector<uint32_t, 2>> turned(warp_size);
  run(RawInstructions{sums.data(), turned.data()}, {.shared_bytes = 512});
  const std::string_view name = arch::chip().name;
  for (int l = 0; l < warp_size; ++l) {
    for (int i = 0; i < 4; ++i) {
      EXPECT_EQ(sums[l][i], name == "hygon" ? 16 * (l % 16) + l / 16 + 4 * i : 16 * (4 * (l / 16) + i) + l % 16);
      if (name != "gfx950") continue;
      EXPECT_EQ(turned[l][i / 2] >> i % 2 * 16 & 0xffff, 4 * ((l & ~15) + (l >> 2 & 3) + 4 * i) + (l & 3));
    }
  }
}

struct FaultyCopy {
  static constexpr int threads = warp_size;

  const float* source;
  int lane_step;

  void operator()() const {
    const SharedTile<float, 8, 32> tile{shared_memory()};
    load_async<threads>(tile, Window<const float>{source + lane_step * lane_index(), 32, 8, 32}, thread_index());
    commit_copies();
    sync_block();
    static_cast<void>(load_shared<float>(tile.at(0, 0)));
  }
};

std::string fault_of(int lane_step) {
  const Buffer<float> source(512);
  try {
    run(FaultyCopy{source.data(), lane_step}, {.shared_bytes = 1024});
  } catch (const host::KernelFault& fault) {
    return fault.what();
  }
  return {};
}

TEST(CdnaProfile, ReportsAMissingWait) { EXPECT_NE(fault_of(0).find("not been waited for"), std::string::npos); }
TEST(CdnaProfile, ReportsWindowsThatDiffer) { EXPECT_NE(fault_of(4).find("same in all lanes"), std::string::npos); }

}  // namespace
}  // namespace tegula::tile

// NOLINTNEXTLINE(bugprone-exception-escape): an unknown chip may end the program.
int main(int count, char** words) {
  testing::InitGoogleTest(&count, words);
  tegula::tile::host::emulator = {.chip = tegula::tile::host::chip_named(count > 1 ? words[1] : "gfx942")};
  return RUN_ALL_TESTS();
}
