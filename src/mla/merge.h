// What a kernel of merge_attention receives.
#pragma once

#include "tegula/math/softmax.h"
#include "tegula/mla.h"

#include "runtime/operation.h"
#include "runtime/view.h"

namespace tegula::mla {

struct MergeProblem {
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
};

extern const Kernel<MergeProblem> merge_gpu;

}  // namespace tegula::mla
