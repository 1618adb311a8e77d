// Decode on Hopper: one persistent block for each multiprocessor, then a small kernel that combines split rows.
#include <bit>
#include <cstdlib>

#include "mla/combine.h"
#include "mla/sm90_loader.h"
#include "mla/sm90_scores.h"
#include "mla/sm90_values.h"

namespace tegula::mla::sm90 {
namespace {

int knob(const char* name, int otherwise) {  // TUNE
  const char* text = getenv(name);
  return text ? atoi(text) : otherwise;
}

template <class T, int Width>
struct Decode {
  static constexpr int threads = block_threads;

  template <int Rows>
  using LoopFor = Loop<T, Width, Rows>;
  static constexpr int shared_bytes =
      std::max({LoopFor<16>::shared_bytes, LoopFor<32>::shared_bytes, LoopFor<wide_rows>::shared_bytes});

  CacheViews<T> cache;
  Split split;
  bool own_pairs;  ///< The blocks of a cluster are in one gang of the requests' own line.
  int tune;
  int ahead;

  TEGULA_DEVICE void operator()() const {
    allow_next_grid();
    Barriers::init();
    if (thread_index() == threads - 1) {
      cache.latent.prefetch_descriptor();
      cache.rope.prefetch_descriptor();
    }
    const bool clustered = own_pairs || split.schedule;
    if (clustered) arrive_cluster_relaxed();

    // Past every loop's record of its first piece, and free until that piece ends.
    const Shared scratch = shared_memory() + 512;
    Share share;
    TEGULA_NO_UNROLL
    for (bool rehearsal = ahead > 0;; rehearsal = false) {
      if (!rehearsal) {
        wait_for_previous_grid();
        forget_cached_loads();
      }
      share = split.template find_share<threads>(scratch);
      if (!rehearsal) break;
      prefetch(share);
      sync_block();
    }

    if (clustered) wait_cluster();
    const bool of_prefix = uniform(share.of_prefix) != 0;
    const bool paired = own_pairs || of_prefix;
    const int rows = split.team(of_prefix).block_rows;
    if (rows == wide_rows) {
      run_roles<LoopFor<wide_rows>>(share, paired);
    } else if (rows == 32) {
      run_roles<LoopFor<32>>(share, paired);
    } else {
      run_roles<LoopFor<16>>(share, paired);
    }
    if (paired) {  // Neither block may end while the other can still arrive at its barriers.
      arrive_cluster_relaxed();
      wait_cluster();
    }
  }

  /// Asks L2 for the first queries and keys of a share.
  TEGULA_DEVICE void prefetch(const Share& share) const {
    constexpr int warp_rows = wide_rows / (threads / warp_size);
    const Problem& problem = split.problem;
    const int warp = warp_index();
    for_each_piece(split, share, [&](const Piece& piece) {
      const Request request = piece.bundle < 0 ? piece.request : problem.request(split.schedule.request(piece.bundle));
      const int key = piece.first_tile * tile_keys + warp * warp_keys;
      const bool wanted = warp / warpgroup_warps < std::min(piece.tiles, ahead - 1) && key < request.length;
      const int page = wanted ? problem.page_of(request, key) : no_page;
      const int row = warp * warp_rows + lane_index();
      if (lane_index() < warp_rows && row < piece.rows) {
        const auto [index, query, head] = split.place(piece, row);
        prefetch_bytes(problem.q_latent.at<T>(index, query, head), Width * sizeof(T));
        if (problem.rope_width > 0) prefetch_global(problem.q_rope.at<T>(index, query, head));
      }
      if (lane_index() == 0 && page != no_page) {
        const int token = problem.pages.by_size.divide(key).remainder;
        TEGULA_UNROLL
        for (int column = 0; column < Width; column += rope_columns)
          tma_prefetch(cache.latent, {page, token, piece.kv_head, column}, cache.reuse);
        tma_prefetch(cache.rope, {page, token, piece.kv_head, cache.rope_column}, cache.reuse);
      }
      return false;
    });
  }

  template <class Loop>
  TEGULA_DEVICE void run_roles(const Share& share, bool paired) const {
    const int group = warp_index() / warpgroup_warps;
    if (group == loader_group) {
      if constexpr (Loop::wide) shrink_registers<48>();
      Loader<Loop>(split, cache, paired, tune).run_share(share);
    } else if (group == score_group) {
      if constexpr (Loop::wide) grow_registers<144>();
      Scorer<Loop>(split, (paired || split.team(false).gang.divisor() > 1) != bool(tune & 2)).run();
    } else {
      if constexpr (Loop::wide) grow_registers<160>();
      Summer<Loop>(split.partials, group, paired).run();
    }
  }
};

/// What the host decides, from shapes alone.
struct Plan {
  Team team;
  int gangs;
  int blocks;
  bool shares_prefixes;
  int launch_tokens;  ///< Under batch invariance, a long batch takes several launches, which bounds the workspace.
  int max_parts;      ///< Of a row under batch invariance.
};

/// The blocks that walk a slab together: as many as its rows fill, up to four, with the fewest left idle.
int choose_gang(int row_tiles) {
  if (row_tiles <= 4) return row_tiles;
  return round_up(row_tiles, 4) * 8 <= round_up(row_tiles, 2) * 9 ? 4 : 2;
}

Plan make_plan(const Problem& problem, const DeviceInfo& device) {
  const int rows = ceil_div(problem.tokens(), std::max(problem.batch, 1)) * problem.group();
  // The two kinds of loop round differently, so under batch invariance the choice cannot follow the batch.
  const int block_rows = knob("ROWS", problem.batch_invariant || rows > 32 ? wide_rows : rows > 16 ? 32 : 16);
  const int gang = std::min(knob("GANG", choose_gang(ceil_div(rows, block_rows))), device.multiprocessors);
  Plan plan{.team = Team::of(block_rows, gang),
            .gangs = device.multiprocessors / gang,
            .blocks = 0,
            .shares_prefixes = problem.schedule != nullptr && gang == 1 && !problem.query_starts &&
                               !problem.batch_invariant && device.multiprocessors >= 4,
            .launch_tokens = problem.tokens(),
            .max_parts = 0};

  plan.team.slab_cost = knob("COST", plan.team.slab_cost);
  // While memory is the limit, a few idle multiprocessors cost nothing. Even batches then split between requests.
  const int slabs = std::max(problem.batch, 1) * problem.kv_heads;
  for (int gangs = plan.gangs; gang <= knob("SNAP", 1) && gangs * 100 >= device.multiprocessors / gang * 96; --gangs) {
    if (gangs % slabs != 0 && slabs % gangs != 0) continue;
    plan.gangs = gangs;
    break;
  }
  plan.gangs = knob("GANGS", plan.gangs);
  plan.blocks = plan.shares_prefixes ? device.multiprocessors / 2 * 2 : plan.gangs * gang;
  if (plan.shares_prefixes) plan.gangs = std::min(plan.gangs, plan.blocks);

  if (problem.batch_invariant) {
    constexpr int max_slots = 1 << 17;
    const int64_t capacity = int64_t{problem.pages.entries} * problem.pages.size;
    plan.max_parts =
        static_cast<int>(std::clamp<int64_t>(ceil_div(capacity, tile_keys << chunk_tiles_log2(1)), 1, max_chunks));
    if (plan.max_parts > 1)
      plan.launch_tokens = std::clamp(max_slots / plan.max_parts / problem.heads, 1, problem.tokens());
  }
  return plan;
}

Partials make_partials(const Problem& problem, const Plan& plan, int first_token, int tokens) {
  Partials partials;
  partials.first_row = first_token * problem.heads;
  partials.rows = tokens * problem.heads;
  partials.homes = partials.rows * (plan.shares_prefixes ? 2 : 1);
  partials.slots = problem.batch_invariant ? partials.rows * plan.max_parts : partials.homes + plan.blocks * wide_rows;
  partials.width = problem.value_width;
  return partials;
}

template <class T>
GlobalTensor<T, 4> cache_tensor(const Problem& problem, const View<4>& view, int width) {
  return {view.at<T>(),
          {problem.pages.count, problem.pages.size, problem.kv_heads, width},
          {view.strides[0], view.strides[1], view.strides[2], 1}};
}

template <class T>
void launch_combine(const Problem& problem, const Partials& partials, const Resources& resources) {
  // Lanes share a row's parts until the device is full. That sets the order of sums, so batch invariance fixes it.
  const int runs = problem.value_width / Combine<T>::run;
  const int resident = knob("CB", resources.device.multiprocessors * Combine<T>::blocks_per_multiprocessor);
  const int64_t room = int64_t{resident} * Combine<T>::threads / (int64_t{partials.rows} * runs);
  const auto ways = static_cast<unsigned>(problem.batch_invariant ? 2 : std::clamp<int64_t>(room, 1, knob("WAYS", 16)));
  const int ways_log2 = std::bit_width(ways) - 1;
  const int row_threads = runs << ways_log2;
  const int64_t blocks = ceil_div(int64_t{partials.rows} * row_threads, Combine<T>::threads);
  if (knob("NOCOMBINE", 0)) return;
  launch(Combine<T>{problem, partials, Divider(problem.heads), Divider(problem.queries), ways_log2,
                    std::countr_zero(static_cast<unsigned>(row_threads))},
         {.blocks = std::min<int64_t>(blocks, resident), .stream = resources.stream, .overlap_previous = true});
}

template <class T, int Width>
void launch_decode(const Problem& problem, const Resources& resources) {
  const Plan plan = make_plan(problem, resources.device);
  Decode<T, Width> decode{};
  decode.cache.latent = {cache_tensor<T>(problem, problem.latent, Width), 1};
  decode.cache.rope = decode.cache.latent;
  decode.cache.rope_column = problem.rope_width > 0 ? 0 : Width;
  if (problem.rope_width > 0) decode.cache.rope = {cache_tensor<T>(problem, problem.rope, problem.rope_width), 1};
  decode.cache.reuse = knob("REUSE", plan.team.gang.divisor() > 2) ? Reuse::normal : Reuse::none;
  decode.own_pairs = plan.team.gang.divisor() % 2 == 0 && plan.team.block_rows == wide_rows && knob("PAIRS", 1);
  decode.tune = knob("TUNE", 0);
  decode.ahead = knob("AHEAD", 0);
  const Schedule schedule =
      plan.shares_prefixes ? Schedule{static_cast<Schedule::Entry*>(problem.schedule), problem.batch} : Schedule{};

  for (int first = 0; first < problem.tokens(); first += plan.launch_tokens) {
    const int tokens = std::min(plan.launch_tokens, problem.tokens() - first);
    Partials partials = make_partials(problem, plan, first, tokens);
    partials.place(resources.workspace);
    decode.split = {problem,
                    schedule,
                    partials,
                    {plan.team, Team::of(wide_rows, 2)},
                    plan.gangs,
                    first,
                    first + tokens,
                    Divider(problem.kv_heads),
                    Divider(problem.queries * problem.group())};
    launch(decode, {.blocks = plan.blocks,
                    .shared_bytes = decode.shared_bytes,
                    .cluster = decode.own_pairs || schedule ? 2 : 1,
                    .stream = resources.stream,
                    .overlap_previous = true});
    launch_combine<T>(problem, partials, resources);
  }
}

bool is_aligned(const View<4>& view) {
  const auto bits =
      reinterpret_cast<uintptr_t>(view.data) | (view.strides[0] | view.strides[1] | view.strides[2]) * sizeof(bf16);
  return bits % 16 == 0;
}

bool supports(const Problem& problem, const DeviceInfo& device) {
  const auto fits = [&](const View<4>& queries, const View<4>& cache, int width) {
    return is_aligned(queries) && is_aligned(cache) && cache_tensor<bf16>(problem, cache, width).suits_tma();
  };
  return device.capability == 90 && (problem.value_width == 512 || problem.value_width == 256) &&
         problem.rope_width <= rope_columns && problem.rope_width % 8 == 0 && is_aligned(problem.out) &&
         problem.tokens() * problem.heads < 1 << 29 && fits(problem.q_latent, problem.latent, problem.value_width) &&
         (problem.rope_width == 0 || fits(problem.q_rope, problem.rope, problem.rope_width));
}

size_t workspace(const Problem& problem, const DeviceInfo& device) {
  const Plan plan = make_plan(problem, device);
  return make_partials(problem, plan, 0, plan.launch_tokens).bytes();
}

void run(const Problem& problem, const Resources& resources) {
#ifdef QUICK
  launch_decode<bf16, 512>(problem, resources);
#else
  with_half_type(problem.out.dtype, [&]<class T>() {
    (problem.value_width == 512 ? launch_decode<T, 512> : launch_decode<T, 256>)(problem, resources);
  });
#endif
}

}  // namespace
}  // namespace tegula::mla::sm90

const tegula::Kernel<tegula::mla::Problem> tegula::mla::decode_sm90{.name = "sm90",
                                                                    .device = DeviceKind::gpu,
                                                                    .supports = sm90::supports,
                                                                    .workspace = sm90::workspace,
                                                                    .run = sm90::run};
