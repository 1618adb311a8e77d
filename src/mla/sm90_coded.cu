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
  using Sources = coded::Sources;
  using Loader = coded::Loader<Stages>;
  template <int Rows>
  using Scorer = coded::Scorer<coded::Loop<Stages, Rows>>;
  template <int Rows>
  using Summer = coded::Summer<coded::Loop<Stages, Rows>>;

  static constexpr Budget heavy_budget{168, 128};
  static constexpr Budget light_budget{120, 112, 64};
  static constexpr int min_rows = MaxRows == wide_rows ? wide_rows : 16;
};

template <class Format, bool Fp8Queries = false>
void launch_format(const Problem& problem, const Plan& plan, const Resources& resources) {
  const bool rope_follows = problem.rope.data == problem.latent.at<std::byte>() + coded::value_width &&
                            std::ranges::equal(problem.rope.strides, problem.latent.strides);
  const coded::Sources sources{.joined = problem.rope_width > 0 && rope_follows};
  if (plan.block_slots == wide_rows) {
    launch_decode<Coded<Format, Fp8Queries, wide_rows>>(problem, plan, sources, resources);
  } else {
    launch_decode<Coded<Format, Fp8Queries, light_rows>>(problem, plan, sources, resources);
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
