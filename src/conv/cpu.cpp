// The convolution's main loops on a CPU. A task walks a few vectors of channels along one part of the tokens.
#include <algorithm>

#include "tegula/math/integer.h"

#include "conv/cpu_states.h"
#include "conv/walk.h"
#include "cpu/channels.h"
#include "cpu/kernel.h"

namespace tegula::conv::inline TEGULA_CPU_LEVEL {
namespace {

using cpu::Channels;

constexpr int task_channels = 512;

// A part this short stays in the cache from one vector of channels to the next.
constexpr int part_tokens = 32;

template <class Visit>
void for_each_walk(const Problem& p, int parts, Visit visit) {
  const int blocks = ceil_div(p.channels, task_channels);
  cpu::for_each_task(int64_t{parts} * blocks, 1.0 * p.tokens() * p.channels, [&](int64_t task, int /*thread*/) {
    const int first = static_cast<int>(task % blocks) * task_channels;
    for (Channels at{first, std::min(first + task_channels, p.channels)}; at.first < at.end; at.first += cpu::lanes) {
      visit(Walk<Channels>(p, at), static_cast<int>(task / blocks));
    }
  });
}

void run_forward(const Problem& p, const Resources& /*resources*/) {
  const int parts = ceil_div(p.tokens(), part_tokens);
  for_each_walk(p, parts, [&](const Walk<Channels>& walk, int part) { walk.forward(p, part, parts); });
  write_final_states(p);
}

// It does not depend on the number of threads, so the sums do not either.
int backward_parts(const Problem& p) { return std::min(128, ceil_div(p.tokens(), part_tokens)); }

size_t backward_workspace(const BackwardProblem& p, const DeviceInfo& /*device*/) {
  return p.sums(backward_parts(p)).bytes();
}

void run_backward(const BackwardProblem& p, const Resources& resources) {
  const PartialSums sums = p.sums(backward_parts(p), resources.workspace);
  for_each_walk(p, sums.parts, [&](const Walk<Channels>& walk, int part) { walk.backward(p, part, sums); });
  sums.add_up_on_cpu();
  write_state_gradients(p);
}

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

}  // namespace tegula::cpu
