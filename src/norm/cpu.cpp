// The norm on a CPU. A group is read twice: for its sums, and then from the cache.
#include <algorithm>

#include "tegula/math/integer.h"

#include "cpu/channels.h"
#include "cpu/kernel.h"
#include "norm/problem.h"

namespace tegula::norm::inline TEGULA_CPU_LEVEL {
namespace {

using cpu::Floats;

template <class Channels, class AnyProblem, class Visit>
void for_each_piece(const AnyProblem& p, int row, int group, Visit visit) {
  const int end = (group + 1) * p.group_size;
  for (Channels at{group * p.group_size, end}; at.first < end; at.first += Channels::width) {
    Piece<Channels> piece;
    piece.fetch(p, at, row);
    visit(at, piece);
  }
}

// A part of the backward pass has sums of its own. Their number does not depend on the threads, so the totals do not.
int part_count(const BackwardProblem& p) { return std::min(64, ceil_div(p.rows, p.rows < 32 ? 4 : 8)); }
int part_count(const Problem& p) { return std::min(64, p.rows); }

template <class Channels>
void normalize(const Problem& p, int row, int group) {
  Floats squares{};
  for_each_piece<Channels>(p, row, group, [&](Channels /*at*/, const auto& piece) { squares += piece.squares(p); });
  const float scale = p.scale(cpu::total(squares));
  for_each_piece<Channels>(p, row, group, [&](Channels at, const auto& piece) { piece.write(p, at, row, scale); });
}

template <class Channels>
void differentiate(const BackwardProblem& p, int row, int group, float* dweight, float* dbias) {
  Floats squares{};
  Floats products{};
  for_each_piece<Channels>(p, row, group, [&](Channels at, const auto& piece) {
    squares += piece.squares(p);
    products += piece.products(p, at);
  });
  const float scale = p.scale(cpu::total(squares));
  const float product = cpu::total(products);
  for_each_piece<Channels>(p, row, group, [&](Channels at, const auto& piece) {
    const Floats term = piece.write_gradients(p, at, row, scale, product, dbias);
    at.store_floats(dweight, at.load_floats(dweight) + term);
  });
}

// The compiler sees that no store changes the copy of the problem, and in the usual case it knows where the gate is.
template <bool GatesInput, class AnyProblem, class Visit>
[[gnu::noinline, gnu::flatten]] void visit_part(const AnyProblem& problem, int part, int parts, Visit visit) {
  AnyProblem p = problem;
  p.gates_input = GatesInput;
  p.gates_output = !GatesInput && problem.gates_output;
  const auto end = static_cast<int>((part + int64_t{1}) * p.rows / parts);
  for (auto row = static_cast<int>(int64_t{part} * p.rows / parts); row < end; ++row) {
    for (int group = 0; group < p.groups; ++group) visit(p, part, row, group);
  }
}

/// Calls `start(part)`, and then `visit(problem, part, row, group)` for each of the part's groups.
template <class AnyProblem, class Start, class Visit>
void for_each_group(const AnyProblem& p, Start start, Visit visit) {
  const int parts = part_count(p);
  cpu::for_each_task(parts, 0.5 * p.rows * p.groups * p.group_size, [&](int64_t task, int /*thread*/) {
    const auto part = static_cast<int>(task);
    start(part);
    p.gates_input ? visit_part<true>(p, part, parts, visit) : visit_part<false>(p, part, parts, visit);
  });
}

void run_forward(const Problem& p, const Resources& /*resources*/) {
  cpu::expect_writes(p.out, {p.rows, p.groups * p.group_size});
  const auto run = [&]<class Channels>() {
    for_each_group(
        p, [](int /*part*/) {},
        [](const Problem& own, int /*part*/, int row, int group) { normalize<Channels>(own, row, group); });
  };
  cpu::with_channels(run, p.group_size, p.x, p.z, p.out);
}

size_t backward_workspace(const BackwardProblem& p, const DeviceInfo& /*device*/) {
  return p.sums(part_count(p)).bytes();
}

void run_backward(const BackwardProblem& p, const Resources& resources) {
  for (const View<2>& view : {p.dx, p.dz}) cpu::expect_writes(view, {p.rows, p.groups * p.group_size});
  const PartialSums sums = p.sums(part_count(p), resources.workspace);
  const auto clear = [&](int part) { std::fill(sums.line(part, 0), sums.line(part + 1, 0), 0.0F); };
  const auto run = [&]<class Channels>() {
    for_each_group(p, clear, [sums](const BackwardProblem& own, int part, int row, int group) {
      differentiate<Channels>(own, row, group, sums.line(part, 0), sums.line(part, 1));
    });
  };
  cpu::with_channels(run, p.group_size, p.x, p.z, p.out, p.dx, p.dz);
  sums.add_up_on_cpu();
}

constexpr Kernel<Problem> forward_cpu{.name = name_of(cpu::level), .device = DeviceKind::cpu, .run = run_forward};
constexpr Kernel<BackwardProblem> backward_cpu{
    .name = name_of(cpu::level), .device = DeviceKind::cpu, .workspace = backward_workspace, .run = run_backward};

}  // namespace
}  // namespace tegula::norm::inline TEGULA_CPU_LEVEL

namespace tegula::cpu {

template <>
const Kernel<norm::Problem>* kernel<norm::Problem, level>() {
  return &norm::forward_cpu;
}

template <>
const Kernel<norm::BackwardProblem>* kernel<norm::BackwardProblem, level>() {
  return &norm::backward_cpu;
}

}  // namespace tegula::cpu
