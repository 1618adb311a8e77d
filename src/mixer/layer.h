// A mixer's sizes, checks of its tensors against them, and the parts of its packed tensors.
#pragma once

#include "tegula/mixer.h"
#include "tegula/norm.h"

#include "runtime/operands.h"

namespace tegula::mixer {

class Layer {
 public:
  /// Checks these three. The stages check them again, but one stage's refusal would follow another's writes.
  Layer(Operands& operands, const Tensor& zxbcdt, const MixerWeights& weights, const MixerOptions& options);

  int batch;
  int length;
  int heads;
  int head_dim;
  int groups;
  int state;
  int inner;
  int channels;
  int width;

  /// Checks a tensor of [batch, length, last].
  void read_tokens(std::string_view name, const Tensor& tensor, Axis last) const;
  void write_tokens(std::string_view name, const Tensor& tensor, Axis last) const;

  /// Parts of zxbcdt or its gradient.
  [[nodiscard]] Tensor z(const Tensor& packed) const { return columns(packed, 0, inner); }
  [[nodiscard]] Tensor conv_part(const Tensor& packed) const { return columns(packed, inner, channels); }
  [[nodiscard]] Tensor dt(const Tensor& packed) const { return columns(packed, inner + channels, heads); }

  /// Parts of the convolution's output or its gradient.
  [[nodiscard]] Tensor x(const Tensor& xBC) const { return by_head(columns(xBC, 0, inner)); }
  [[nodiscard]] Tensor b(const Tensor& xBC) const { return cut(columns(xBC, inner, groups * state), groups); }
  [[nodiscard]] Tensor c(const Tensor& xBC) const {
    return cut(columns(xBC, channels - groups * state, groups * state), groups);
  }

  [[nodiscard]] Tensor by_head(const Tensor& tokens) const { return cut(tokens, heads); }

  /// The norm of `y`. There must be a weight.
  [[nodiscard]] RmsNorm norm(const Tensor& y, const std::optional<Tensor>& z) const;

  static Tensor columns(Tensor tokens, int first, int count);

  /// Joins the batch and the length.
  static Tensor rows(const Tensor& tokens);

 private:
  static Tensor cut(Tensor tokens, int parts);

  void read_sizes();
  void read_parameters() const;
  void require_even_tokens(const Argument& argument, const Tensor& tensor) const;

  Operands& operands_;
  const Tensor& zxbcdt_;
  const MixerWeights& weights_;
  const MixerOptions& options_;
};

}  // namespace tegula::mixer
