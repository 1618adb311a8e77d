// What the fronts of the scan and the step both check.
#pragma once

#include <algorithm>

#include "ssd/pools.h"
#include "ssd/step_problem.h"

namespace tegula::ssd {

constexpr int64_t most_channels = int64_t{1} << 24;

inline int state_size(const Argument& argument, int64_t size) {
  if (size == 0) argument.refuse("must have a state of at least 1 value, found 0");
  return counted(argument, "state values a channel", size, most_state);
}

inline int group_count(const Argument& B, int64_t groups, int heads) {
  if (groups == 0 || heads % groups != 0) {
    B.refuse("must have a number of groups that divides the ", heads, " heads, found ", groups);
  }
  return counted(B, "groups", groups, most_channels);
}

inline StepRule step_rule(std::string_view operation, bool softplus, float low, float high) {
  if (!(low <= high)) refuse(operation, "dt_limit must be a lower and an upper bound, found ", low, " and ", high);
  return {.use_softplus = softplus, .low = low, .high = high};
}

inline void read_head_parameters(Operands& operands, const std::optional<Tensor>& D,
                                 const std::optional<Tensor>& dt_bias, int heads, int head_dim) {
  if (dt_bias) operands.read_floats("dt_bias", *dt_bias).shape({{"heads", heads}});
  if (!D) return;
  Argument skip = operands.read_floats("D", *D);
  D->rank == 1 ? skip.shape({{"heads", heads}}) : skip.shape({{"heads", heads}, {"head_dim", head_dim}});
}

inline int step_tokens(const Argument& x, int64_t tokens) {
  if (tokens == 0) x.refuse("must have at least 1 token a row, found 0");
  return counted(x, "tokens a row", tokens, most_step_tokens);
}

/// A view with one more axis, of stride 0, if `absent`. The tensor's own axes leave room for it.
template <int Rank>
View<Rank> with_axis(View<Rank> view, int axis, bool absent) {
  if (absent) std::ranges::rotate(view.strides + axis, view.strides + Rank - 1, view.strides + Rank);
  return view;
}

bool has_no_channels(const auto& problem) { return problem.batch == 0 || problem.heads == 0 || problem.head_dim == 0; }

}  // namespace tegula::ssd
