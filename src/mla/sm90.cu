// Decode on Hopper: what it takes, and its kernels for a 16-bit cache.
#include "mla/sm90/decode.h"
#include "mla/sm90/plain_loader.h"
#include "mla/sm90/plain_scores.h"
#include "mla/sm90/plain_values.h"

namespace tegula::mla::sm90 {
namespace {

template <class T, int Width, int MinRows, int MaxRows, bool BothHoldBack = false>
struct Plain {
  using Stages = plain::Stages<T, Width, MinRows, MaxRows, BothHoldBack>;
  using Sources = plain::Sources<T>;
  using Loader = plain::Loader<Stages>;
  template <int Rows>
  using Scorer = plain::Scorer<plain::Loop<Stages, Rows>>;
  template <int Rows>
  using Summer = plain::Summer<plain::Loop<Stages, Rows>>;

  static constexpr Budget heavy_budget{160, 144};
  static constexpr Budget light_budget{96, 96, 64};
  static constexpr int min_rows = MinRows;
  static constexpr int more_rows(int rows) { return 2 * rows; }
};

/// Whether TMA brings each tile to several pairs of blocks.
bool mostly_hits_l2(const Problem& problem, const Team& team) {
  return team.paired && team.gang.divisor() > 2 && !has_scattered_rows(problem);
}

/// The wide loop is a few percent faster in a kernel without the others.
template <class T, int Width>
void launch_plain(const Problem& problem, const Plan& plan, const Resources& resources) {
  const Source<T> queries = Parts<T>::of_queries(problem).source(2);
  const plain::Sources<T> sources{queries, problem.sparse ? queries : Parts<T>::of_cache(problem).source(1)};
  const auto launch = [&]<class Family>(Family) { launch_decode<Family>(problem, plan, sources, resources); };
  if (plan.block_slots < wide_rows) {
    launch(Plain<T, Width, 16, light_rows>{});
  } else if (plan.team.block_rows < wide_rows) {  // Only shared prefixes take the wide loop.
    launch(Plain<T, Width, 16, wide_rows>{});
  } else if (mostly_hits_l2(problem, plan.team)) {
    launch(Plain<T, Width, wide_rows, wide_rows, Width == 512>{});  // Narrower products are too short to gain.
  } else {
    launch(Plain<T, Width, wide_rows, wide_rows>{});
  }
}

bool supports(const Problem& problem, const DeviceInfo& device) {
  if (device.capability != 90 || problem.heads > 1 << 11 || problem.tokens() * problem.heads >= 1 << 28 ||
      !is_aligned(problem.out)) {
    return false;
  }
  const bool plain = problem.format == CacheFormat::plain;
  const bool halved = problem.value_width == 256 && (plain || problem.format == CacheFormat::e4m3);
  if ((problem.value_width != 512 && !halved) || problem.rope_width > rope_columns) return false;
  if (plain) {
    return problem.rope_width % 8 == 0 && Parts<bf16>::of_queries(problem).suit_tma() &&
           Parts<bf16>::of_cache(problem).suit_tma() && is_aligned(problem.extra);
  }
  if (problem.fp8_queries() && !Parts<e4m3>::of_cache(problem).suit_tma()) return false;
  return problem.rope_width % 16 == 0 && is_aligned(problem.q_latent) && is_aligned(problem.q_rope) &&
         (has_scales(problem) || (is_aligned(problem.latent) && is_aligned(problem.rope) && is_aligned(problem.extra)));
}

size_t workspace(const Problem& problem, const DeviceInfo& device) {
  const Plan plan = make_plan(problem, device.multiprocessors);
  return make_partials(problem, plan, 0, plan.launch_tokens).bytes();
}

void run(const Problem& problem, const Resources& resources) {
  const Plan plan = make_plan(problem, resources.device.multiprocessors);
  if (problem.format != CacheFormat::plain) {
    launch_coded(problem, plan, resources);
    return;
  }
  with_half_type(problem.out.dtype, [&]<class T>() {
    (problem.value_width == 512 ? launch_plain<T, 512> : launch_plain<T, 256>)(problem, plan, resources);
  });
}

}  // namespace
}  // namespace tegula::mla::sm90

const tegula::Kernel<tegula::mla::Problem> tegula::mla::decode_sm90{.name = "sm90",
                                                                    .device = DeviceKind::gpu,
                                                                    .supports = sm90::supports,
                                                                    .workspace = sm90::workspace,
                                                                    .run = sm90::run};
