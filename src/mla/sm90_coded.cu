// Decode on Hopper, from a quantized cache.
#include "mla/sm90/coded_loader.h"
#include "mla/sm90/coded_scores.h"
#include "mla/sm90/coded_values.h"
#include "mla/sm90/decode.h"

namespace tegula::mla::sm90 {
namespace {

template <class Format, bool Fp8Queries, int MaxRows>
struct Coded {
  using Stages = coded::Stages<Format, Fp8Queries, MaxRows>;
  using Sources = coded::Sources<Stages>;
  using Loader = coded::Loader<Stages>;
  template <int Rows>
  using Scorer = coded::Scorer<coded::Loop<Stages, Rows>>;
  template <int Rows>
  using Summer = coded::Summer<coded::Loop<Stages, Rows>>;

  static constexpr Budget heavy_budget = Fp8Queries ? Budget{176, 112} : Budget{168, 128};
  static constexpr Budget light_budget{120, 112, 64};
  static constexpr int min_rows = MaxRows == wide_rows && !Fp8Queries ? wide_rows : 16;
  static constexpr int more_rows(int rows) { return rows + 16; }
};

template <class Format, bool Fp8Queries = false>
void launch_format(const Problem& problem, const Plan& plan, const Resources& resources) {
  const auto launch = [&]<class Family>() {
    launch_decode<Family>(problem, plan, typename Family::Sources(problem), resources);
  };
  if (plan.block_slots > light_rows) {
    launch.template operator()<Coded<Format, Fp8Queries, wide_rows>>();
  } else {
    launch.template operator()<Coded<Format, Fp8Queries, light_rows>>();
  }
}

}  // namespace

void launch_coded(const Problem& problem, const Plan& plan, const Resources& resources) {
  if (problem.fp8_queries()) {
    launch_format<cache::E4m3, true>(problem, plan, resources);
    return;
  }
  with_cache_format(problem.format, [&]<class Format>() {
    if constexpr (Narrow<typename Format::Code>) launch_format<Format>(problem, plan, resources);
  });
}

}  // namespace tegula::mla::sm90
