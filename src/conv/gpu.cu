// The convolution on a GPU. Neighbouring threads walk neighbouring channels along the same part of the tokens.
#include <algorithm>

#include "tegula/math/integer.h"

#include "conv/gpu_filter.h"
#include "conv/gpu_runs.h"
#include "conv/gpu_step.h"
#include "conv/states.h"

namespace tegula::conv {
namespace {

constexpr int block_threads = 128;

// A part rereads the three tokens before it, so it is not cut shorter than this.
constexpr int least_part = 8;

// The forward pass has parts of at most this, in several waves, so that faster multiprocessors take more of them.
constexpr int most_forward_part = 64;

// Which part and which channels each thread takes.
template <class Channels>
struct Walkers {
  int used;
  int columns;  ///< In whole warps: two parts in one would meet sequences' edges at different times, and take turns.
  int parts;

  /// As many parts as fill the device once.
  Walkers(const Problem& p, const DeviceInfo& device, int resident_blocks)
      : used(p.channels / Channels::width),
        columns(used < tile::warp_size ? used : round_up(used, tile::warp_size)),
        parts(std::min(ceil_div(p.tokens(), least_part),
                       std::max(1, device.multiprocessors * resident_blocks * block_threads / columns))) {}

  [[nodiscard]] int64_t blocks() const { return ceil_div(int64_t{parts} * columns, block_threads); }
  [[nodiscard]] TEGULA_DEVICE bool has_work() const { return part() < parts && thread() % columns < used; }
  [[nodiscard]] TEGULA_DEVICE int part() const { return static_cast<int>(thread() / columns); }
  [[nodiscard]] TEGULA_DEVICE Channels channels() const {
    return {static_cast<int>(thread() % columns) * Channels::width};
  }

 private:
  TEGULA_DEVICE static int64_t thread() { return int64_t{tile::block_index()} * block_threads + tile::thread_index(); }
};

template <class Channels>
struct Forward {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = !Channels::is_wide ? 8 : Channels::alignment == 2 ? 3 : 4;

  Problem p;
  Walkers<Channels> walkers;
  bool is_dense = has_dense_filter(p);

  TEGULA_DEVICE void operator()() const {
    const int part = walkers.part();
    const Channels at = walkers.channels();
    tile::wait_for_previous_grid();
    tile::allow_next_grid();
    if (walkers.has_work()) Walk<Channels>(taps_of(p, at, is_dense), at).forward(p, Part::of(p, part, walkers.parts));
  }
};

template <class Channels>
struct Backward {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = Channels::is_wide ? 2 : 6;

  BackwardProblem p;
  Walkers<Channels> walkers;
  PartialSums sums;
  bool is_dense = has_dense_filter(p);

  TEGULA_DEVICE void operator()() const {
    const int part = walkers.part();
    const Channels at = walkers.channels();
    tile::wait_for_previous_grid();
    tile::allow_next_grid();
    if (walkers.has_work()) Walk<Channels>(taps_of(p, at, is_dense), at).backward(p, part, sums);
  }
};

// Runs a job of states.h, with `splits` blocks for each item.
template <class Job>
struct EachChannel {
  static constexpr int threads = 256;

  Job job;
  int splits;

  TEGULA_DEVICE void operator()() const {
    const int item = tile::block_index() / splits;
    tile::wait_for_previous_grid();
    tile::allow_next_grid();
    if (!job.has_work(item)) return;
    const int first = tile::block_index() % splits * threads + tile::thread_index();
    TEGULA_NO_UNROLL
    for (int channel = first; channel < job.p.channels; channel += splits * threads) job.run(item, channel);
  }
};

void launch(const auto& kernel, int64_t blocks, const Resources& resources) {
  tile::launch(kernel, {.blocks = blocks, .stream = resources.stream, .overlap_previous = true});
}

template <class Job>
void launch_job(const Job& job, const Resources& resources) {
  const int splits = job.is_sparse() ? 1 : ceil_div(job.p.channels, EachChannel<Job>::threads);
  launch(EachChannel<Job>{job, splits}, int64_t{job.items()} * splits, resources);
}

// The alignment of tensors whose tokens are contiguous, or 0 if a walk along their channels does better.
int run_alignment(const Problem& p, const auto&... views) {
  if (p.tokens() == 0) return 0;
  if ((gpu::fits(by_channel(views), p.length) && ...)) return 16;
  const bool is_ragged = (gpu::fits(by_channel(views), 0, 2) && ...) && gpu::alignment(p.channels, views...) == 0;
  return is_ragged ? size_of(p.x.dtype) : 0;
}

template <class Body>
auto with_runs(DType dtype, int alignment, Body body) {
  return with_float_type(dtype, [&]<class T>() {
    return alignment == 16 ? body.template operator()<gpu::Channels<T>>()
                           : body.template operator()<gpu::Channels<T, sizeof(T)>>();
  });
}

void launch_forward(const Problem& p, const Resources& resources) {
  if (const int alignment = run_alignment(p, p.x, p.out); alignment > 0) {
    with_runs(p.x.dtype, alignment, [&]<class Tokens>() {
      const int channels = Run<Tokens>::warp_channels(p, resources.device);
      launch(ForwardRuns<Tokens>{p, channels}, Run<Tokens>::blocks(p, channels), resources);
    });
    return;
  }
  gpu::with_channels(p.x.dtype, gpu::alignment(p.channels, p.x, p.out), [&]<class Channels>() {
    Walkers<Channels> walkers(p, resources.device, Forward<Channels>::blocks_per_multiprocessor);
    if (walkers.parts > 0) walkers.parts *= ceil_div(ceil_div(p.tokens(), most_forward_part), walkers.parts);
    launch(Forward<Channels>{p, walkers}, walkers.blocks(), resources);
  });
}

void run_forward(const Problem& p, const Resources& resources) {
  launch_forward(p, resources);
  launch_job(FinalStates{p}, resources);
}

template <class Body>
auto with_backward(const BackwardProblem& p, const DeviceInfo& device, std::byte* workspace, Body body) {
  if (const int alignment = run_alignment(p, p.x, p.out, p.dx); alignment > 0) {
    return with_runs(p.x.dtype, alignment, [&]<class Tokens>() {
      const int channels = Run<Tokens>::warp_channels(p, device);
      return body(BackwardRuns<Tokens>{p, channels, p.sums(Run<Tokens>::parts(p), workspace)},
                  Run<Tokens>::blocks(p, channels));
    });
  }
  return gpu::with_channels(p.x.dtype, gpu::alignment(p.channels, p.x, p.out, p.dx), [&]<class Channels>() {
    const Walkers<Channels> walkers(p, device, Backward<Channels>::blocks_per_multiprocessor);
    return body(Backward<Channels>{p, walkers, p.sums(walkers.parts, workspace)}, walkers.blocks());
  });
}

size_t backward_workspace(const BackwardProblem& p, const DeviceInfo& device) {
  return with_backward(p, device, nullptr, [](const auto& kernel, int64_t /*blocks*/) { return kernel.sums.bytes(); });
}

void run_backward(const BackwardProblem& p, const Resources& resources) {
  with_backward(p, resources.device, resources.workspace, [&](const auto& kernel, int64_t blocks) {
    launch(kernel, blocks, resources);
    kernel.sums.add_up_on_gpu(resources.stream);
  });
  launch_job(StateGradients{p}, resources);
}

void run_step(const StepProblem& p, const Resources& resources) {
  if (!is_wide(p)) {
    launch_job(Step{p}, resources);
    return;
  }
  const auto run = [&](const auto& kernel) { launch(kernel, int64_t{p.batch} * kernel.row_blocks, resources); };
  with_float_type(p.x.dtype, [&]<class T>() {
    const auto with_size = [&]<int Size>() {
      p.length == 1 ? run(WideStep<T, Size, true>{p}) : run(WideStep<T, Size, false>{p});
    };
    p.size == most_width ? with_size.template operator()<most_width>() : with_size.template operator()<most_history>();
  });
}

}  // namespace

const Kernel<Problem> forward_gpu{.name = "general", .device = DeviceKind::gpu, .run = run_forward};
const Kernel<BackwardProblem> backward_gpu{
    .name = "general", .device = DeviceKind::gpu, .workspace = backward_workspace, .run = run_backward};
const Kernel<StepProblem> step_gpu{.name = "general", .device = DeviceKind::gpu, .run = run_step};

}  // namespace tegula::conv
