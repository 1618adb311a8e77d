// Checks of tensors whose shape and type follow from another argument's.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "runtime/check.h"

namespace tegula {

/// How many sequences the `entries` of `cu_seqlens` pack into a batch of one.
inline int packed_sequences(const Argument& cu_seqlens, int entries, int batch, bool has_seq_idx) {
  if (entries < 1) cu_seqlens.refuse("must have at least 1 entry, found 0");
  if (batch != 1) cu_seqlens.refuse("needs a batch of 1, found ", batch);
  if (has_seq_idx) cu_seqlens.refuse("must not be given together with seq_idx, found both");
  return entries - 1;
}

/// Remembers a call's tensors as they are checked, so that each output is held apart from all before it.
class Operands {
 public:
  Operands(std::string_view operation, const Tensor& x) : operation_(operation), check_(operation, "x", x) {}

  Argument read(std::string_view name, const Tensor& tensor) {
    seen_.emplace_back(name, &tensor);
    return check_(name, tensor);
  }

  Argument read_floats(std::string_view name, const Tensor& tensor) {
    return read(name, tensor).dtype({DType::f32, DType::f16, DType::bf16});
  }

  Argument read_like(std::string_view name, const Tensor& tensor, const Tensor& model) {
    Argument argument = read(name, tensor).dtype({model.dtype});
    if (!std::ranges::equal(shape_of(tensor).values, shape_of(model).values)) {
      argument.refuse("must have shape ", shape_of(model), ", found ", shape_of(tensor));
    }
    return argument;
  }

  /// `alias` is the one tensor that may share its memory.
  void write(std::string_view name, const Tensor& tensor, const Tensor* alias = nullptr) const {
    Argument argument = check_(name, tensor).writable();
    for (const auto& [other_name, other] : seen_) {
      if (other != &tensor && other != alias) argument.apart_from(other_name, *other);
    }
  }

  void write_like(std::string_view name, const Tensor& tensor, const Tensor& model) {
    read_like(name, tensor, model);
    write(name, tensor);
  }

  /// The gradient of an optional argument.
  void write_like(std::string_view name, const std::optional<Tensor>& tensor, const std::optional<Tensor>& model) {
    if (tensor && model) {
      write_like(name, *tensor, *model);
    } else if (tensor || model) {
      refuse(operation_, name, " must be given together with its tensor, found only one");
    }
  }

 private:
  std::string_view operation_;
  Checker check_;
  std::vector<std::pair<std::string_view, const Tensor*>> seen_;
};

}  // namespace tegula
