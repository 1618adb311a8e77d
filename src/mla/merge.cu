// merge_attention on any GPU: a thread for each run of columns.
#include "tegula/math/integer.h"
#include "tegula/tile/tile.h"

#include "mla/merge.h"

namespace tegula::mla {
namespace {

template <class T>
struct MergeRuns {
  static constexpr int threads = 256;

  MergeProblem problem;
  int runs;  ///< In a row.

  TEGULA_DEVICE void operator()() const {
    const int64_t run = int64_t{tile::block_index()} * threads + tile::thread_index();
    if (run / runs < problem.rows) problem.merge_run<T>(run / runs, static_cast<int>(run % runs) * MergeProblem::run);
  }
};

void run(const MergeProblem& problem, const Resources& resources) {
  const int runs = ceil_div(problem.width, MergeProblem::run);
  with_float_type(problem.merged.out.dtype, [&]<class T>() {
    tile::launch(MergeRuns<T>{problem, runs},
                 {.blocks = ceil_div(problem.rows * runs, MergeRuns<T>::threads), .stream = resources.stream});
  });
}

}  // namespace

const Kernel<MergeProblem> merge_gpu{.name = "gpu", .device = DeviceKind::gpu, .run = run};

}  // namespace tegula::mla
