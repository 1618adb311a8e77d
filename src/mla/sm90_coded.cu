// Decode on Hopper, from a quantized cache.
#include "mla/sm90/coded_loader.h"
#include "mla/sm90/coded_scores.h"
#include "mla/sm90/coded_values.h"
#include "mla/sm90/decode.h"

namespace tegula::mla::sm90 {
namespace {

template <class Format, int Width, bool Fp8Queries, int MinRows, int MaxRows>
struct Coded {
  using Stages = coded::Stages<Format, Width, Fp8Queries, MaxRows>;
  using Sources = coded::Sources<Stages>;
  using Loader = coded::Loader<Stages>;
  template <int Rows>
  using Scorer = coded::Scorer<coded::Loop<Stages, Rows>>;
  template <int Rows>
  using Summer = coded::Summer<coded::Loop<Stages, Rows>>;

  static constexpr Budget heavy_budget = Width == 256 ? Budget{128, 192, 64}
                                         : Fp8Queries ? Budget{176, 112}
                                                      : Budget{168, 128};
  static constexpr Budget light_budget{120, 112, 64};
  static constexpr int min_rows = MinRows;
  static constexpr int more_rows(int rows) { return rows + 16; }
};

template <class Format, int Width, bool Fp8Queries = false>
void launch_format(const Problem& problem, const Plan& plan, const Resources& resources) {
  const auto launch = [&]<class Family>() {
    launch_decode<Family>(problem, plan, typename Family::Sources(problem), resources);
  };
  if (plan.block_slots <= light_rows) {
    launch.template operator()<Coded<Format, Width, Fp8Queries, 16, light_rows>>();
  } else if (plan.team.block_rows < wide_rows) {  // Only FP8 queries have such loops in a heavy kernel.
    launch.template operator()<Coded<Format, Width, Fp8Queries, Fp8Queries ? 16 : wide_rows, wide_rows>>();
  } else {  // This loop is a few percent faster in a kernel without the others.
    launch.template operator()<Coded<Format, Width, Fp8Queries, wide_rows, wide_rows>>();
  }
}

}  // namespace

void launch_coded(const Problem& problem, const Plan& plan, const Resources& resources) {
  const bool fp8 = problem.fp8_queries();
  if (problem.value_width == 256) {
    (fp8 ? launch_format<cache::E4m3, 256, true> : launch_format<cache::E4m3, 256>)(problem, plan, resources);
  } else if (fp8) {
    launch_format<cache::E4m3, 512, true>(problem, plan, resources);
  } else {
    with_cache_format(problem.format, [&]<class Format>() {
      if constexpr (Narrow<typename Format::Code>) launch_format<Format, 512>(problem, plan, resources);
    });
  }
}

}  // namespace tegula::mla::sm90
