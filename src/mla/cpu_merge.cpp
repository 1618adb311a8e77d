// merge_attention on a CPU.
#include <algorithm>
#include <cmath>
#include <span>

#include "tegula/math/integer.h"

#include "cpu/convert.h"
#include "mla/merge.h"
#include "runtime/threads.h"

namespace tegula::mla::inline TEGULA_CPU_LEVEL {
namespace {

using cpu::Floats;
using cpu::lanes;

constexpr int together = 4;  // Vectors, whose sums hide each other's latency.
constexpr int task_rows = 16;

template <cpu::Known What>
[[gnu::flatten]] void merge_row(const MergeProblem& p, int64_t request, int64_t query, int64_t head) {
  const auto line_of = [&](const MergeProblem::Part& part) {
    return cpu::Line(part.out, p.width, request, query, head).as<What>();
  };
  cpu::Line lines[max_merged_parts];  // Of the parts that are not empty.
  float weights[max_merged_parts];    // At first, their scores.
  int count = 0;
  Softmax softmax;
  for (const MergeProblem::Part& part : std::span(p.parts, p.count)) {
    const float score = *part.lse.at<float>(request, query, head) * log2_e;
    if (std::abs(score) == infinity) continue;
    softmax.raise(score);
    lines[count] = line_of(part);
    weights[count++] = score;
  }
  for (float& weight : std::span(weights, count)) weight = softmax.add(weight);
  *p.merged.lse.at<float>(request, query, head) = softmax.log_sum(-infinity);

  const cpu::Line out = line_of(p.merged);
  const float normalizer = softmax.normalizer();
  for (int64_t column = 0, width = p.width; column < width; column += together * lanes) {
    Floats sums[together] = {};
    for (int part = 0; part < count; ++part) {
      const cpu::Line line = lines[part].as<What>();
      for (int i = 0; i < together; ++i) sums[i] += weights[part] * line.load(static_cast<int>(column) + i * lanes);
    }
    for (int i = 0; i < together; ++i) out.store(static_cast<int>(column) + i * lanes, normalizer * sums[i]);
  }
}

void run(const MergeProblem& p, const Resources& /*resources*/) {
  const double nanoseconds = static_cast<double>(p.rows) * p.count * (10 + 0.05 * p.width);
  cpu::with_known(p.merged.out.dtype, p.width % (together * lanes) == 0, [&]<cpu::Known What>() {
    parallel_for(ceil_div(p.rows, task_rows), nanoseconds, [&](int64_t task, int /*thread*/) {
      for (int64_t row = task * task_rows; row < std::min((task + 1) * task_rows, p.rows); ++row) {
        merge_row<What>(p, row / p.heads / p.queries, row / p.heads % p.queries, row % p.heads);
      }
    });
  });
}

constexpr Kernel<MergeProblem> entry{.name = name_of(cpu::level), .device = DeviceKind::cpu, .run = run};

}  // namespace
}  // namespace tegula::mla::inline TEGULA_CPU_LEVEL

template <>
const tegula::Kernel<tegula::mla::MergeProblem>* tegula::cpu::kernel<tegula::mla::MergeProblem, tegula::cpu::level>() {
  return &mla::entry;
}
