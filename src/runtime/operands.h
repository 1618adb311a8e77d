// Checks of tensors whose shape and type follow from another argument's.
#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "runtime/check.h"
#include "runtime/overlap.h"

namespace tegula {

constexpr std::initializer_list<DType> float_types = {DType::f32, DType::f16, DType::bf16};
constexpr std::initializer_list<DType> index_types = {DType::i32, DType::i64};

/// Remembers a call's tensors as they are checked, so that each output is held apart from all before it.
class Operands {
 public:
  Operands(std::string_view operation, const Tensor& leader, std::string_view leader_name = "x")
      : operation_(operation), check_(operation, leader_name, leader) {}

  [[nodiscard]] std::string_view operation() const { return operation_; }

  /// For more checks of a tensor that has been read.
  [[nodiscard]] Argument named(std::string_view name, const Tensor& tensor) const { return {operation_, name, tensor}; }

  Argument read(std::string_view name, const Tensor& tensor) {
    seen_.at(count_++) = {name, &tensor, address_range(tensor)};
    return check_(name, tensor);
  }

  Argument read_floats(std::string_view name, const Tensor& tensor) { return read(name, tensor).dtype(float_types); }
  Argument read_indices(std::string_view name, const Tensor& tensor) { return read(name, tensor).dtype(index_types); }

  /// Checks a list of indices, and gives its length.
  int read_list(std::string_view name, const Tensor& tensor, Axis axis) {
    return counted(read_indices(name, tensor).shape({axis}), "entries", tensor.shape[0]);
  }

  /// Gives the number of sequences that `cu_seqlens` packs into a batch of one.
  int read_starts(const Tensor& cu_seqlens, int batch, bool has_seq_idx) {
    const int entries = read_list("cu_seqlens", cu_seqlens, {"sequences + 1"});
    const Argument starts = named("cu_seqlens", cu_seqlens);
    if (entries < 1) starts.refuse("must have at least 1 entry, found 0");
    if (batch != 1) starts.refuse("needs a batch of 1, found ", batch);
    if (has_seq_idx) starts.refuse("must not be given together with seq_idx, found both");
    return entries - 1;
  }

  Argument read_like(std::string_view name, const Tensor& tensor, const Tensor& model) {
    Argument argument = read(name, tensor).dtype({model.dtype});
    if (!std::ranges::equal(shape_of(tensor).values, shape_of(model).values)) {
      argument.refuse("must have shape ", shape_of(model), ", found ", shape_of(tensor));
    }
    return argument;
  }

  /// For a tensor that has been read. Only `aliases` may share its memory.
  void write(std::string_view name, const Tensor& tensor, std::initializer_list<const Tensor*> aliases = {}) const {
    Argument argument = named(name, tensor).writable();
    const AddressRange range = address_range(tensor);
    for (const Seen& other : std::span(seen_).first(count_)) {
      if (!range.meets(other.range) || other.tensor == &tensor) continue;
      if (std::ranges::find(aliases, other.tensor) == aliases.end()) argument.apart_from(other.name, *other.tensor);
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
  struct Seen {
    std::string_view name;
    const Tensor* tensor;
    AddressRange range;
  };

  std::string_view operation_;
  Checker check_;
  std::array<Seen, 32> seen_;
  size_t count_ = 0;
};

}  // namespace tegula
