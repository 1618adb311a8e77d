// merge_attention: its checks, and its table of kernels.
#include "mla/merge.h"

#include "cpu/level.h"
#include "mla/rows.h"

namespace tegula {
namespace mla {
namespace {

constexpr std::string_view name = "merge_attention";

const Operation<MergeProblem> operation(name,
                                        {
#if TEGULA_WITH_GPU
                                            &merge_gpu,
#endif
                                        },
                                        cpu::kernels<MergeProblem>());

MergeProblem read_problem(std::span<const PartialAttention> parts, const PartialAttention& merged) {
  if (parts.empty() || parts.size() > max_merged_parts) {
    refuse(name, "there must be from 1 to ", max_merged_parts, " parts, found ", parts.size());
  }
  const Tensor& first = parts[0].out;
  const Checker check(name, "the first part", first);
  QueryAxes axes{.one_axis = first.rank == 3};
  axes.expect(check("each part's out", first).dtype({DType::f32, DType::f16, DType::bf16}), Axis{"heads"},
              Axis{"width"});
  axes.read_sizes(first);
  const Axis heads{"heads", size_from_end(first, 1)};
  const Axis width{"width", size_from_end(first, 0)};
  if (width.size == 0 || std::max({axes.queries, heads.size, width.size}) > INT32_MAX) {
    refuse(name, "each part's out must have a column, and axes below 2^31; found shape ", shape_of(first));
  }
  const auto read = [&](const PartialAttention& part, std::string_view out_name, std::string_view lse_name) {
    axes.expect(check(out_name, part.out).dtype({first.dtype}).contiguous_last_axis(), heads, width);
    axes.expect(check(lse_name, part.lse).dtype({DType::f32}), heads);
    return MergeProblem::Part{view_with_batch<4>(part.out), view_with_batch<3>(part.lse)};
  };

  MergeProblem problem{};
  problem.rows = first.elements() / width.size;
  problem.queries = static_cast<int>(axes.queries);
  problem.heads = static_cast<int>(heads.size);
  problem.width = static_cast<int>(width.size);
  problem.merged = read(merged, "out", "lse");
  Argument out = check("out", merged.out).writable();
  Argument lse = check("lse", merged.lse).writable().apart_from("out", merged.out);
  for (const PartialAttention& part : parts) {
    problem.parts[problem.count++] = read(part, "each part's out", "each part's lse");
    out.apart_from("a part's out", part.out);
    lse.apart_from("a part's lse", part.lse);
  }
  return problem;
}

}  // namespace
}  // namespace mla

void merge_attention(std::span<const PartialAttention> parts, const PartialAttention& merged, const Context& context) {
  mla::operation.run(mla::read_problem(parts, merged), merged.out.device, context);
}

}  // namespace tegula
