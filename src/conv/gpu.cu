// The convolution on a GPU. Neighbouring threads walk neighbouring channels along the same part of the tokens.
#include <algorithm>

#include "tegula/math/integer.h"

#include "conv/states.h"
#include "conv/walk.h"
#include "runtime/channels.h"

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
  int columns;
  int parts;

  /// As many parts as fill the device once.
  Walkers(const Problem& p, const DeviceInfo& device, int resident_blocks)
      : columns(p.channels / Channels::width),
        parts(std::min(ceil_div(p.tokens(), least_part),
                       std::max(1, device.multiprocessors * resident_blocks * block_threads / columns))) {}

  [[nodiscard]] int64_t blocks() const { return ceil_div(int64_t{parts} * columns, block_threads); }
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
  static constexpr int blocks_per_multiprocessor = 4;

  Problem p;
  Walkers<Channels> walkers;

  TEGULA_DEVICE void operator()() const {
    const int part = walkers.part();
    if (part < walkers.parts) Walk<Channels>(p, walkers.channels()).forward(p, part, walkers.parts);
  }
};

template <class Channels>
struct Backward {
  static constexpr int threads = block_threads;
  static constexpr int blocks_per_multiprocessor = 2;

  BackwardProblem p;
  Walkers<Channels> walkers;
  PartialSums sums;

  TEGULA_DEVICE void operator()() const {
    const int part = walkers.part();
    if (part < walkers.parts) Walk<Channels>(p, walkers.channels()).backward(p, part, sums);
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
    if (!job.has_work(item)) return;
    const int first = tile::block_index() % splits * threads + tile::thread_index();
    TEGULA_NO_UNROLL
    for (int channel = first; channel < job.p.channels; channel += splits * threads) job.run(item, channel);
  }
};

template <class Job>
void launch_job(const Job& job, void* stream) {
  const int splits = job.is_sparse() ? 1 : ceil_div(job.p.channels, EachChannel<Job>::threads);
  tile::launch(EachChannel<Job>{job, splits}, {.blocks = int64_t{job.items()} * splits, .stream = stream});
}

bool is_wide(const Problem& p) { return gpu::fits(p.x, p.channels) && gpu::fits(p.out, p.channels); }

void run_forward(const Problem& p, const Resources& resources) {
  gpu::with_channels(p.x.dtype, is_wide(p), [&]<class Channels>() {
    Walkers<Channels> walkers(p, resources.device, Forward<Channels>::blocks_per_multiprocessor);
    if (walkers.parts > 0) walkers.parts *= ceil_div(ceil_div(p.tokens(), most_forward_part), walkers.parts);
    tile::launch(Forward<Channels>{p, walkers}, {.blocks = walkers.blocks(), .stream = resources.stream});
  });
  launch_job(FinalStates{p}, resources.stream);
}

template <class Body>
auto with_backward(const BackwardProblem& p, const DeviceInfo& device, std::byte* workspace, Body body) {
  return gpu::with_channels(p.x.dtype, is_wide(p) && gpu::fits(p.dx, p.channels), [&]<class Channels>() {
    const Walkers<Channels> walkers(p, device, Backward<Channels>::blocks_per_multiprocessor);
    return body(Backward<Channels>{p, walkers, p.sums(walkers.parts, workspace)});
  });
}

size_t backward_workspace(const BackwardProblem& p, const DeviceInfo& device) {
  return with_backward(p, device, nullptr, [](const auto& kernel) { return kernel.sums.bytes(); });
}

void run_backward(const BackwardProblem& p, const Resources& resources) {
  with_backward(p, resources.device, resources.workspace, [&](const auto& kernel) {
    tile::launch(kernel, {.blocks = kernel.walkers.blocks(), .stream = resources.stream});
    kernel.sums.add_up_on_gpu(resources.stream);
  });
  launch_job(StateGradients{p}, resources.stream);
}

// A step is bound by instructions, most of which only find out types and sizes. Models take one token through a full
// filter, all in one 16-bit type; with those as constants, the compiler drops the rest.
template <DType Type>
struct UsualStep : Step {
  static bool takes(const StepProblem& p) {
    return p.length == 1 && p.width == most_width && p.size <= most_width && !p.positions && p.x.dtype == Type &&
           p.weight.dtype == Type && p.pool.states.dtype == Type && (!p.bias || p.bias.dtype == Type);
  }

  TEGULA_DEVICE void run(int row, int channel) const {
    Step known{p};
    known.p.length = 1;
    known.p.width = most_width;
    known.p.size = p.size == most_width ? most_width : most_width - 1;
    known.p.positions = {};
    known.p.x.dtype = known.p.out.dtype = known.p.weight.dtype = known.p.bias.dtype = known.p.pool.states.dtype = Type;
    known.run(row, channel);
  }
};

void run_step(const StepProblem& p, const Resources& resources) {
  if (UsualStep<DType::bf16>::takes(p)) {
    launch_job(UsualStep<DType::bf16>{{p}}, resources.stream);
  } else if (UsualStep<DType::f16>::takes(p)) {
    launch_job(UsualStep<DType::f16>{{p}}, resources.stream);
  } else {
    launch_job(Step{p}, resources.stream);
  }
}

}  // namespace

const Kernel<Problem> forward_gpu{.name = "general", .device = DeviceKind::gpu, .run = run_forward};
const Kernel<BackwardProblem> backward_gpu{
    .name = "general", .device = DeviceKind::gpu, .workspace = backward_workspace, .run = run_backward};
const Kernel<StepProblem> step_gpu{.name = "general", .device = DeviceKind::gpu, .run = run_step};

}  // namespace tegula::conv
