// What a kernel of merge_attention receives, and the arithmetic that its kernels share.
#pragma once

#include "tegula/math/softmax.h"
#include "tegula/mla.h"

#include "runtime/operation.h"
#include "runtime/view.h"

namespace tegula::mla {

struct MergeProblem {
  /// Columns are merged this many at a time.
  static constexpr int run = 8;

  struct Part {
    View<4> out;  ///< [request, query, head, column], with a last stride of 1.
    View<3> lse;
  };

  int64_t rows;
  int queries;
  int heads;
  int width;
  int count;
  Part merged;
  Part parts[max_merged_parts];

  /// Merges up to `run` columns of a row, from `column` on. The first of a row's runs also writes its lse.
  template <class T>
  TEGULA_HOST_DEVICE void merge_run(int64_t row, int column) const {
    const int64_t head = row % heads;
    const int64_t query = row / heads % queries;
    const int64_t request = row / heads / queries;
    Softmax softmax;
    float sums[run] = {};
    for (int part = 0; part < count; ++part) {
      const float score = *parts[part].lse.at<float>(request, query, head) * log2_e;
      if (fabsf(score) == infinity) continue;
      const float factor = softmax.raise(score);
      const float weight = softmax.add(score);
      const T* values = parts[part].out.at<T>(request, query, head, column);
      TEGULA_UNROLL
      for (int i = 0; i < run; ++i) {
        if (column + i < width) sums[i] = sums[i] * factor + weight * to_float(values[i]);
      }
    }
    const float normalizer = softmax.normalizer();
    T* target = merged.out.at<T>(request, query, head, column);
    TEGULA_UNROLL
    for (int i = 0; i < run; ++i) {
      if (column + i < width) target[i] = from_float<T>(sums[i] * normalizer);
    }
    if (column == 0) *merged.lse.at<float>(request, query, head) = softmax.log_sum(-infinity);
  }
};

extern const Kernel<MergeProblem> merge_gpu;

}  // namespace tegula::mla
