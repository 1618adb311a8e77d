// The convolution on a CPU. A task walks a few vectors of channels along one part of the tokens, unless those are
// contiguous.
#include <algorithm>
#include <optional>

#include "tegula/math/integer.h"

#include "conv/cpu_columns.h"
#include "conv/cpu_runs.h"
#include "conv/cpu_states.h"
#include "conv/cpu_step.h"
#include "conv/walk.h"
#include "cpu/channels.h"
#include "cpu/kernel.h"

namespace tegula::conv::inline TEGULA_CPU_LEVEL {
namespace {

constexpr int task_channels = 512;

// A part this short stays in the cache from one vector of channels to the next.
constexpr int part_tokens = 32;

template <class Channels, class AnyProblem, class Visit>
[[gnu::flatten]] void walk_parts(const AnyProblem& problem, int first_channel, int first_part, int end_part,
                                 Visit visit) {
  const AnyProblem p = problem;  // So that the compiler sees that no store changes it.
  std::optional<Walk<Channels>> walks[task_channels / cpu::lanes];
  const int end = std::min(first_channel + task_channels, p.channels);
  const int count = ceil_div(end - first_channel, cpu::lanes);
  for (int i = 0; i < count; ++i) {
    const Channels at{first_channel + i * cpu::lanes, end};
    walks[i].emplace(load_taps(problem, at), at);
  }
  for (int part = first_part; part < end_part; ++part) {
    for (const auto& walk : walks) {
      if (walk) visit(p, Walk<Channels>(*walk), part);
    }
  }
}

template <class Channels, class AnyProblem, class Visit>
void for_each_walk(const AnyProblem& p, int parts, Visit visit) {
  const int blocks = ceil_div(p.channels, task_channels);
  const int together = std::clamp(parts / (4 * thread_count()), 1, 8);  // They share the loads of the weights.
  cpu::for_each_task(int64_t{ceil_div(parts, together)} * blocks, 0.5 * p.tokens() * p.channels,
                     [&](int64_t task, int /*thread*/) {
                       const int first = static_cast<int>(task / blocks) * together;
                       walk_parts<Channels>(p, static_cast<int>(task % blocks) * task_channels, first,
                                            std::min(first + together, parts), visit);
                     });
}

void run_forward(const Problem& problem, const Resources& /*resources*/) {
  cpu::expect_writes(problem.out, {problem.batch, problem.length, problem.channels});
  const int parts = ceil_div(problem.tokens(), part_tokens);
  const auto run = [&]<class Channels>() {
    for_each_walk<Channels>(problem, parts, [parts](const Problem& p, const auto& walk, int part) {
      walk.forward(p, Part::of(p, part, parts));
    });
  };
  has_runs(problem) ? forward_runs(problem) : cpu::with_channels(run, problem.channels, problem.x, problem.out);
  write_final_states(problem);
}

// It does not depend on the number of threads, so the sums do not either.
int backward_parts(const Problem& p) {
  return std::min(128, ceil_div(p.tokens(), has_runs(p) ? run_tokens : 2 * part_tokens));
}

size_t backward_workspace(const BackwardProblem& p, const DeviceInfo& /*device*/) {
  return p.sums(backward_parts(p)).bytes();
}

void run_backward(const BackwardProblem& problem, const Resources& resources) {
  cpu::expect_writes(problem.dx, {problem.batch, problem.length, problem.channels});
  const PartialSums sums = problem.sums(backward_parts(problem), resources.workspace);
  const auto run = [&]<class Channels>() {
    for_each_walk<Channels>(problem, sums.parts, [sums](const BackwardProblem& p, const auto& walk, int part) {
      walk.backward(p, part, sums);
    });
  };
  has_runs(problem) ? backward_runs(problem, sums)
                    : cpu::with_channels(run, problem.channels, problem.x, problem.out, problem.dx);
  sums.add_up_on_cpu();
  write_state_gradients(problem);
}

constexpr Kernel<StepProblem> step_cpu{.name = name_of(cpu::level), .device = DeviceKind::cpu, .run = run_step};
constexpr Kernel<Problem> forward_cpu{.name = name_of(cpu::level), .device = DeviceKind::cpu, .run = run_forward};
constexpr Kernel<BackwardProblem> backward_cpu{
    .name = name_of(cpu::level), .device = DeviceKind::cpu, .workspace = backward_workspace, .run = run_backward};

}  // namespace
}  // namespace tegula::conv::inline TEGULA_CPU_LEVEL

namespace tegula::cpu {

template <>
const Kernel<conv::Problem>* kernel<conv::Problem, level>() {
  return &conv::forward_cpu;
}

template <>
const Kernel<conv::BackwardProblem>* kernel<conv::BackwardProblem, level>() {
  return &conv::backward_cpu;
}

template <>
const Kernel<conv::StepProblem>* kernel<conv::StepProblem, level>() {
  return &conv::step_cpu;
}

}  // namespace tegula::cpu
