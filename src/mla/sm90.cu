// Decode on Hopper: one persistent block for each multiprocessor, then a small kernel that combines split rows.
#include "mla/combine.h"
#include "mla/sm90_loader.h"
#include "mla/sm90_plan.h"
#include "mla/sm90_scores.h"
#include "mla/sm90_values.h"

namespace tegula::mla::sm90 {
namespace {

template <class T, int Width>
struct Decode {
  static constexpr int threads = block_threads;

  Source<T> queries;
  Source<T> cache;
  Split split;

  [[nodiscard]] TEGULA_HOST_DEVICE bool clustered() const { return split.own_team.paired || split.schedule; }

  TEGULA_DEVICE void operator()() const {
    allow_next_grid();
    Control::init();
    if (thread_index() == threads - warpgroup_size - 1) {
      cache.latent.prefetch_descriptor();
      cache.rope.prefetch_descriptor();
      queries.latent.prefetch_descriptor();
      queries.rope.prefetch_descriptor();
    }
    if (clustered()) {
      arrive_cluster_relaxed();
      wait_cluster();
    } else {
      sync_block();
    }

    const int group = uniform(thread_index() / warpgroup_size);
    if (group == loader_group) {
      shrink_registers<48>();
      Loader<Stages<T, Width>>(split, queries, cache).run_share();
    } else if (group == score_group) {
      wait_for_previous_grid();
      Control::inputs_ready().arrive_warp();
      grow_registers<144>();
      with_loop([&]<class Loop>(const Team&) { Scorer<Loop>(split).run(); });
    } else {
      grow_registers<160>();
      with_loop([&]<class Loop>(const Team& team) { Summer<Loop>(split, group, team.paired).run(); });
    }
  }

  /// The block's first piece shows which line it is on, and so which loop it runs.
  template <class Body>
  TEGULA_DEVICE void with_loop(Body body) const {
    Control::opened().wait({});
    const Team& team = split.team(uniform(load_record<Piece>(Control::piece({})).of_prefix) != 0);
    if (team.block_rows == wide_rows) {
      body.template operator()<Loop<T, Width, wide_rows>>(team);
    } else if (team.block_rows == 32) {
      body.template operator()<Loop<T, Width, 32>>(team);
    } else {
      body.template operator()<Loop<T, Width, 16>>(team);
    }
  }
};

/// The two parts of the queries or of the cache.
template <class T>
struct Parts {
  GlobalTensor<T, 4> latent;
  GlobalTensor<T, 4> rope;

  Parts(const Problem& problem, const View<4>& latent_view, const View<4>& rope_view, int i, int j, int k)
      : latent{latent_view.at<T>(),
               {i, j, k, problem.value_width},
               {latent_view.strides[0], latent_view.strides[1], latent_view.strides[2], 1}},
        rope{rope_view.at<T>(),
             {i, j, k, problem.rope_width},
             {rope_view.strides[0], rope_view.strides[1], rope_view.strides[2], 1}} {}

  static Parts of_queries(const Problem& p) {
    return {p, p.q_latent, p.q_rope, p.ragged() ? 1 : p.batch, p.queries, p.heads};
  }
  static Parts of_cache(const Problem& p) { return {p, p.latent, p.rope, p.pages.count, p.pages.size, p.kv_heads}; }

  [[nodiscard]] bool has_rope() const { return rope.sizes[3] > 0; }
  [[nodiscard]] bool suit_tma() const { return latent.suits_tma() && (!has_rope() || rope.suits_tma()); }

  [[nodiscard]] Source<T> source(int row_axis) const {
    return {
        {latent, row_axis}, {has_rope() ? rope : latent, row_axis}, has_rope() ? 0 : static_cast<int>(latent.sizes[3])};
  }
};

template <class T, int Width>
void launch_decode(const Problem& problem, const Resources& resources) {
  const Plan plan = make_plan(problem, resources.device.multiprocessors);

  for (int first = 0; first < problem.tokens(); first += plan.launch_tokens) {
    const Decode<T, Width> decode{.queries = Parts<T>::of_queries(problem).source(2),
                                  .cache = Parts<T>::of_cache(problem).source(1),
                                  .split = make_split(problem, plan, first, resources.workspace)};
    launch(decode, {.blocks = plan.blocks,
                    .shared_bytes = Stages<T, Width>::shared_bytes,
                    .cluster = decode.clustered() ? 2 : 1,
                    .stream = resources.stream,
                    .overlap_previous = true});
    launch_combine<T>(decode.split, plan, resources);
  }
}

bool supports(const Problem& problem, const DeviceInfo& device) {
  if (problem.format != CacheFormat::plain || problem.sparse || problem.max_scores) return false;
  const View<4>& out = problem.out;
  const auto out_bits =
      reinterpret_cast<uintptr_t>(out.data) | (out.strides[0] | out.strides[1] | out.strides[2]) * sizeof(bf16);
  return device.capability == 90 && (problem.value_width == 512 || problem.value_width == 256) &&
         problem.rope_width <= rope_columns && problem.rope_width % 8 == 0 && out_bits % 16 == 0 &&
         problem.heads <= 1 << 11 && problem.tokens() * problem.heads < 1 << 28 &&
         Parts<bf16>::of_queries(problem).suit_tma() && Parts<bf16>::of_cache(problem).suit_tma();
}

size_t workspace(const Problem& problem, const DeviceInfo& device) {
  const Plan plan = make_plan(problem, device.multiprocessors);
  return make_partials(problem, plan, 0, plan.launch_tokens).bytes();
}

void run(const Problem& problem, const Resources& resources) {
  with_half_type(problem.out.dtype, [&]<class T>() {
    (problem.value_width == 512 ? launch_decode<T, 512> : launch_decode<T, 256>)(problem, resources);
  });
}

}  // namespace
}  // namespace tegula::mla::sm90

const tegula::Kernel<tegula::mla::Problem> tegula::mla::decode_sm90{.name = "sm90",
                                                                    .device = DeviceKind::gpu,
                                                                    .supports = sm90::supports,
                                                                    .workspace = sm90::workspace,
                                                                    .run = sm90::run};
