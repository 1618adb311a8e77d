// The portable decode kernel: any call, on any GPU. Persistent blocks share the keys out as split.h says, and a small
// kernel combines the rows that were split.
#include "mla/gpu_block.h"
#include "mla/plan.h"

namespace tegula::mla::gpu {
namespace {

/// The blocks that a multiprocessor has registers for.
constexpr int most_resident(int rows) { return rows == strip_rows ? 3 : 2; }

template <class T, int Rows, Reading How>
struct Decode {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = most_resident(Rows);
  using Memory = Layout<Rows, How>;

  Job<Rows, How> job;

  TEGULA_DEVICE void operator()() const {
    wait_for_previous_grid();
    const Share share = find_share<threads>(job.split, thread_index(), Memory::scratch(), [] { sync_block(); });
    if (thread_index() == 0) store_record(Memory::walk(), Walk{Walker(share)});
    TEGULA_NO_UNROLL
    while (true) {
      if (thread_index() == 0) take_piece();
      sync_block();
      if (shuffle(load_record<Piece>(Memory::piece()).tiles, 0) == 0) break;
      const int passes = How == Reading::general ? ceil_div(job.split.problem.value_width, window_latent) : 1;
      TEGULA_NO_UNROLL
      for (int pass = 0; pass < passes; ++pass) Attention<T, Rows, How>(job, pass).run();
    }
    if (How == Reading::general && !job.cuts) write_padding();
  }

  /// One thread does this for the block.
  TEGULA_DEVICE void take_piece() const {
    Walk walk = load_record<Walk>(Memory::walk());
    Piece piece;
    TEGULA_NO_UNROLL
    do {
      piece = walk.walker.next(job.split);
    } while (piece.tiles != 0 && piece.rows == 0);
    store_record(Memory::walk(), walk);
    store_record(Memory::piece(), piece);
  }

  /// Otherwise the kernel that combines does this.
  TEGULA_DEVICE void write_padding() const {
    const Problem& problem = job.split.problem;
    const QueryRange owned = problem.owned_queries();
    for (int query = block_index(); problem.ragged() && query < problem.queries; query += block_count()) {
      if (query >= owned.begin && query < owned.end) continue;
      for (int head = thread_index(); head < problem.heads; head += threads) {
        problem.finish_row(Softmax(), 0, query, head);
        for (int column = 0; column < problem.value_width; ++column) *problem.out.at<bf16>(0, query, head, column) = {};
      }
    }
  }
};

bool can_cut(const Problem& problem) {
  return problem.value_width <= window_latent && problem.value_width % 16 == 0 && is_aligned(problem.out);
}

/// How a problem runs on a device.
struct Choice {
  DType type;  ///< Of the products.
  Reading reading;
  bool raw;
  Slicing slicing;
  int rows;
  int resident;  ///< Blocks on a multiprocessor.
  bool deep;     ///< Whether they have the most stages.
  Plan plan;
};

/// Calls `body.operator()<T, Rows, How>()` for the kernel that was chosen.
template <class Body>
auto with_kernel(const Choice& choice, Body body) {
  const auto with_rows = [&]<class T, Reading How>() {
    return choice.rows == strip_rows ? body.template operator()<T, strip_rows, How>()
                                     : body.template operator()<T, 2 * strip_rows, How>();
  };
  if (choice.reading == Reading::direct) return with_rows.template operator()<f16, Reading::direct>();
  return with_half_type(choice.type, [&]<class T>() {
    return choice.reading == Reading::general ? body.template operator()<T, strip_rows, Reading::general>()
                                              : with_rows.template operator()<T, Reading::staged>();
  });
}

int shared_bytes(const Choice& choice) {
  return with_kernel(
      choice, [&]<class, int Rows, Reading How>() { return Layout<Rows, How>::of(choice.raw, choice.deep).bytes(); });
}

constexpr int reserved_bytes = 1024;  ///< Of shared memory, for each block but the first.

int fitting_blocks(const Choice& choice, const DeviceInfo& device) {
  return (device.shared_bytes + reserved_bytes) / (shared_bytes(choice) + reserved_bytes);
}

/// A further block on each multiprocessor hides more of a step's latency. But it loads queries, and leaves parts to be
/// combined, which a short call does not pay back.
int wanted_blocks(const Problem& problem, const Choice& choice, int gang, int multiprocessors) {
  // CDNA cannot wait for some copies and not for others, so only more blocks keep more of them in flight.
  if (TEGULA_CDNA || choice.reading == Reading::general || choice.rows > strip_rows) return most_resident(choice.rows);

  // The most tiles of a multiprocessor for which one block is faster, and two, as fitted on an H100.
  using Limits = std::pair<int64_t, int64_t>;
  const auto [for_one, for_two] = choice.reading == Reading::direct ? Limits{1, INT64_MAX}
                                  : choice.raw                      ? Limits{1, 8}
                                                                    : Limits{16, 64};
  const int64_t slabs = int64_t{problem.requests()} * problem.kv_heads * gang;
  const int64_t tiles = ceil_div(slabs * ceil_div(problem.most_keys(), tile_keys), multiprocessors);
  const int for_keys = tiles <= for_one ? 1 : tiles <= for_two ? 2 : 3;

  // With many requests, one block starts its next while the others run.
  return static_cast<int>(within<int64_t>(ceil_div(slabs, multiprocessors), for_keys, most_resident(choice.rows)));
}

/// Blocks that start early would gather unevenly where there is room for more than were planned.
int padded_bytes(const Choice& choice, const DeviceInfo& device) {
  const bool has_room = choice.resident < most_resident(choice.rows);
  return std::max(shared_bytes(choice), has_room ? device.shared_bytes / (choice.resident + 1) + reserved_bytes : 0);
}

Choice choose(const Problem& problem, const DeviceInfo& device) {
  Choice choice{};
  choice.slicing = with_cache_format(problem.format, [&]<class Format>() { return Slicing::of<Format>(problem); });
  const bool cache_aligned = choice.slicing.scale_bytes > 0 ||
                             (is_aligned(problem.latent) && is_aligned(problem.rope) && is_aligned(problem.extra));
  const bool general = !can_cut(problem) || problem.rope_width > window_rope ||
                       choice.slicing.row_rope_bytes % 16 != 0 || !cache_aligned || !is_aligned(problem.q_latent) ||
                       !is_aligned(problem.q_rope);
  // e4m3 is exact in float16, and takes the fewest instructions to get there.
  choice.type = problem.fp8_queries() ? DType::f16 : problem.out.dtype;
  const bool direct = choice.type == DType::f16 && problem.format == CacheFormat::e4m3;
  choice.reading = general ? Reading::general : direct ? Reading::direct : Reading::staged;
  choice.raw = general || problem.format != CacheFormat::plain;

  // A gang's blocks read the same keys at about the same time, so all but one find them in L2.
  const int rows = ceil_div(problem.tokens(), std::max(problem.requests(), 1)) * problem.group();
  choice.rows = general || rows <= strip_rows ? strip_rows : 2 * strip_rows;
  if (shared_bytes(choice) > device.shared_bytes) choice.rows = strip_rows;
  const int widest_gang = std::min(ceil_div(rows, choice.rows), 8);
  choice.resident =
      within(fitting_blocks(choice, device), 1, wanted_blocks(problem, choice, widest_gang, device.multiprocessors));
  choice.deep = choice.resident <= (choice.reading == Reading::direct ? 2 : 1);
  choice.deep = choice.deep && fitting_blocks(choice, device) >= choice.resident;
  const int blocks = choice.resident * device.multiprocessors;
  const int gang = std::min(widest_gang, blocks);
  choice.plan = make_plan(problem, Team::of(choice.rows, gang, choice.rows > 16 ? 4 : 2), blocks);
  if (!can_cut(problem)) choice.plan.max_length = tile_keys;
  return choice;
}

template <class T, int Rows, Reading How>
void launch_decode(const Problem& problem, const Choice& choice, const Resources& resources) {
  const int windows = std::max(ceil_div(problem.value_width, window_latent), ceil_div(problem.rope_width, window_rope));
  for (int first = 0; first < problem.tokens(); first += choice.plan.launch_tokens) {
    const Decode<T, Rows, How> decode{{.split = make_split(problem, choice.plan, first, resources.workspace),
                                       .layout = Layout<Rows, How>::of(choice.raw, choice.deep),
                                       .slicing = choice.slicing,
                                       .windows = windows,
                                       .slack = problem.max_scores ? 0.0F : 6.0F,
                                       .cuts = can_cut(problem)}};
    launch(decode, {.blocks = choice.plan.blocks,
                    .shared_bytes = padded_bytes(choice, resources.device),
                    .stream = resources.stream,
                    .overlap_previous = true});
    if (!decode.job.cuts) continue;
    launch_combine(decode.job.split, choice.plan, resources);
  }
}

size_t workspace(const Problem& problem, const DeviceInfo& device) {
  if (!can_cut(problem)) return 0;
  const Plan plan = choose(problem, device).plan;
  return make_partials(problem, plan, 0, plan.launch_tokens).bytes();
}

void run(const Problem& problem, const Resources& resources) {
  const Choice choice = choose(problem, resources.device);
  with_kernel(choice,
              [&]<class T, int Rows, Reading How>() { launch_decode<T, Rows, How>(problem, choice, resources); });
}

}  // namespace
}  // namespace tegula::mla::gpu

const tegula::Kernel<tegula::mla::Problem> tegula::mla::decode_gpu{
    .name = "gpu", .device = DeviceKind::gpu, .workspace = gpu::workspace, .run = gpu::run};
