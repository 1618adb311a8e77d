// merge_attention on any GPU: a thread for each run of columns.
#include "tegula/math/integer.h"
#include "tegula/tile/tile.h"

#include "mla/merge.h"

namespace tegula::mla {
namespace {

constexpr int run_columns = 8;

template <class T>
struct MergeRuns {
  static constexpr int threads = 256;

  MergeProblem problem;
  int runs;  ///< In a row.

  TEGULA_DEVICE void operator()() const {
    const int64_t run = int64_t{tile::block_index()} * threads + tile::thread_index();
    if (run / runs < problem.rows) merge_run(run / runs, static_cast<int>(run % runs) * run_columns);
  }

 private:
  /// Merges up to `run_columns` columns of a row, from `column` on. The first of a row's runs also writes its lse.
  TEGULA_DEVICE void merge_run(int64_t row, int column) const {
    const auto& [rows, queries, heads, width, count, merged, parts] = problem;
    const int64_t head = row % heads;
    const int64_t query = row / heads % queries;
    const int64_t request = row / heads / queries;
    Softmax softmax;
    float sums[run_columns] = {};
    for (int part = 0; part < count; ++part) {
      const float score = *parts[part].lse.at<float>(request, query, head) * log2_e;
      if (fabsf(score) == infinity) continue;
      const float factor = softmax.raise(score);
      const float weight = softmax.add(score);
      const T* values = parts[part].out.at<T>(request, query, head, column);
      TEGULA_UNROLL
      for (int i = 0; i < run_columns; ++i) {
        if (column + i < width) sums[i] = sums[i] * factor + weight * to_float(values[i]);
      }
    }
    const float normalizer = softmax.normalizer();
    T* target = merged.out.at<T>(request, query, head, column);
    TEGULA_UNROLL
    for (int i = 0; i < run_columns; ++i) {
      if (column + i < width) target[i] = from_float<T>(sums[i] * normalizer);
    }
    if (column == 0) *merged.lse.at<float>(request, query, head) = softmax.log_sum(-infinity);
  }
};

void run(const MergeProblem& problem, const Resources& resources) {
  const int runs = ceil_div(problem.width, run_columns);
  with_float_type(problem.merged.out.dtype, [&]<class T>() {
    tile::launch(MergeRuns<T>{problem, runs},
                 {.blocks = ceil_div(problem.rows * runs, MergeRuns<T>::threads), .stream = resources.stream});
  });
}

}  // namespace

const Kernel<MergeProblem> merge_gpu{.name = "gpu", .device = DeviceKind::gpu, .run = run};

}  // namespace tegula::mla
