// The portable decode kernel: any call, on any GPU. Persistent blocks share the keys out as split.h says, and a small
// kernel combines the rows that were split.
#include "mla/gpu_block.h"
#include "mla/plan.h"

namespace tegula::mla::gpu {
namespace {

/// The blocks that a multiprocessor has registers for.
constexpr int most_resident(int rows) { return rows == strip_rows ? 3 : 2; }

/// It does not let the next grid start early: the blocks that combine would crowd onto the first multiprocessors to
/// come free.
template <class T, int Rows, Reading How>
struct Decode {
  static constexpr int threads = warps * warp_size;
  static constexpr int blocks_per_multiprocessor = most_resident(Rows);
  using Memory = Layout<Rows, How>;

  Job<Rows, How> job;

  TEGULA_DEVICE void operator()() const {
    wait_for_previous_grid();
    Walker walker(find_share<threads>(job.split, thread_index(), Memory::scratch(), [] { sync_block(); }));
    TEGULA_NO_UNROLL
    while (true) {
      const Piece piece = walker.next(job.split);
      if (piece.tiles == 0) break;
      if (piece.rows == 0) continue;
      if (thread_index() == 0) store_record(Memory::piece(), piece);
      sync_block();
      const int passes = How == Reading::general ? ceil_div(job.split.problem.value_width, window_latent) : 1;
      TEGULA_NO_UNROLL
      for (int pass = 0; pass < passes; ++pass) Attention<T, Rows, How>(job, pass).run();
    }
    if (How == Reading::general && !job.cuts) write_padding();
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
  return with_kernel(choice, [&]<class, int Rows, Reading How>() { return Layout<Rows, How>::of(choice.raw).bytes(); });
}

/// As many blocks as registers and shared memory allow.
int resident_blocks(const Choice& choice, const DeviceInfo& device) {
  constexpr int reserved = 1024;  // For each block but the first.
  const int fitting = (device.shared_bytes + reserved) / (shared_bytes(choice) + reserved);
  return within(fitting, 1, most_resident(choice.rows)) * device.multiprocessors;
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
  const int blocks = resident_blocks(choice, device);
  const int gang = std::min({ceil_div(rows, choice.rows), blocks, 8});
  choice.plan = make_plan(problem, Team::of(choice.rows, gang), blocks);
  if (!can_cut(problem)) choice.plan.max_length = tile_keys;
  return choice;
}

template <class T, int Rows, Reading How>
void launch_decode(const Problem& problem, const Choice& choice, const Resources& resources) {
  const int windows = std::max(ceil_div(problem.value_width, window_latent), ceil_div(problem.rope_width, window_rope));
  for (int first = 0; first < problem.tokens(); first += choice.plan.launch_tokens) {
    const Decode<T, Rows, How> decode{{.split = make_split(problem, choice.plan, first, resources.workspace),
                                       .layout = Layout<Rows, How>::of(choice.raw),
                                       .slicing = choice.slicing,
                                       .windows = windows,
                                       .cuts = can_cut(problem)}};
    launch(decode, {.blocks = choice.plan.blocks,
                    .shared_bytes = decode.job.layout.bytes(),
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
