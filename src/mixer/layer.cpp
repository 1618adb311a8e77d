#include "mixer/layer.h"

#include "conv/checks.h"
#include "norm/checks.h"
#include "ssd/checks.h"

namespace tegula::mixer {

Layer::Layer(Operands& operands, const Tensor& zxbcdt, const MixerWeights& weights, const MixerOptions& options)
    : operands_(operands), zxbcdt_(zxbcdt), weights_(weights), options_(options) {
  read_sizes();
  read_parameters();
}

void Layer::read_sizes() {
  const Argument packed = operands_.read_floats("zxbcdt", zxbcdt_).shape({{"batch"}, {"length"}, {"width"}});
  const Argument A = operands_.read_floats("A", weights_.A).shape({{"heads"}});
  const Argument taps = operands_.read_floats("conv_weight", weights_.conv_weight).shape({{"channels"}, {"width"}});
  require_even_tokens(packed, zxbcdt_);
  heads = counted(A, "heads", weights_.A.shape[0], ssd::most_channels);
  if (heads == 0) A.refuse("must have at least 1 head, found 0");
  if (options_.groups <= 0 || heads % options_.groups != 0) {
    refuse(operands_.operation(), "groups must divide the ", heads, " heads, found ", options_.groups);
  }
  groups = static_cast<int>(options_.groups);
  batch = counted(packed, "rows", zxbcdt_.shape[0], conv::most_tokens / heads);
  length = counted(packed, "tokens a row", zxbcdt_.shape[1], conv::most_tokens / std::max(batch, 1));
  channels = counted(taps, "channels", weights_.conv_weight.shape[0], ssd::most_channels);
  width = conv::checked_width(taps, weights_.conv_weight.shape[1]);

  inner = counted(packed, "values a token", zxbcdt_.shape[2]) - channels - heads;
  if (inner <= 0 || inner % heads != 0) {
    packed.refuse("must have heads * head_dim + ", channels, " + heads values a token, for ", heads,
                  " heads and conv_weight's channels, found ", zxbcdt_.shape[2]);
  }
  if (channels <= inner || (channels - inner) % (2 * groups) != 0) {
    taps.refuse("must have ", inner, " + 2 * groups * state channels, for ", groups, " groups, found ", channels);
  }
  head_dim = inner / heads;
  state = ssd::state_size(taps, (channels - inner) / (2 * groups));
}

void Layer::read_parameters() const {
  const std::string_view operation = operands_.operation();
  if (weights_.conv_bias) operands_.read_floats("conv_bias", *weights_.conv_bias).shape({{"channels", channels}});
  ssd::read_head_parameters(operands_, weights_.D, weights_.dt_bias, heads, head_dim);
  ssd::step_rule(operation, true, options_.dt_min, options_.dt_max);
  if (!weights_.norm_weight) return;
  operands_.read_floats("norm_weight", *weights_.norm_weight).shape({{"heads * head_dim", inner}});
  norm::check_options(operation, "norm_group_size", options_.norm_group_size.value_or(inner), inner, options_.eps);
}

void Layer::require_even_tokens(const Argument& argument, const Tensor& tensor) const {
  if (!weights_.norm_weight || tensor.shape[0] <= 1 || tensor.shape[1] <= 1) return;
  if (tensor.strides[0] != tensor.shape[1] * tensor.strides[1]) {
    argument.refuse("must have one stride for the tokens of all rows, found strides ", strides_of(tensor));
  }
}

void Layer::read_tokens(std::string_view name, const Tensor& tensor, Axis last) const {
  require_even_tokens(
      operands_.read(name, tensor).dtype({zxbcdt_.dtype}).shape({{"batch", batch}, {"length", length}, last}), tensor);
}

void Layer::write_tokens(std::string_view name, const Tensor& tensor, Axis last) const {
  read_tokens(name, tensor, last);
  operands_.write(name, tensor);
}

RmsNorm Layer::norm(const Tensor& y, const std::optional<Tensor>& z) const {
  return {.x = rows(y),
          .weight = weights_.norm_weight.value_or(Tensor{}),
          .z = z ? std::optional(rows(*z)) : std::nullopt,
          .eps = options_.eps,
          .group_size = options_.norm_group_size.value_or(inner / groups),
          .norm_before_gate = options_.norm_before_gate};
}

Tensor Layer::columns(Tensor tokens, int first, int count) {
  if (tokens.data != nullptr)
    tokens.data = static_cast<std::byte*>(tokens.data) + first * tokens.strides[2] * size_of(tokens.dtype);
  tokens.shape[2] = count;
  return tokens;
}

Tensor Layer::cut(Tensor tokens, int parts) {
  tokens.rank = 4;
  tokens.shape[3] = tokens.shape[2] / parts;
  tokens.shape[2] = parts;
  tokens.strides[3] = tokens.strides[2];
  tokens.strides[2] *= tokens.shape[3];
  return tokens;
}

Tensor Layer::rows(const Tensor& tokens) {
  const auto& shape = tokens.shape;
  const auto& strides = tokens.strides;
  return {tokens.data,
          tokens.dtype,
          tokens.device,
          {shape[0] * shape[1], shape[2]},
          {strides[shape[1] == 1 ? 0 : 1], strides[2]}};
}

}  // namespace tegula::mixer
