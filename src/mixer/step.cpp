// The mixer's decode step.
#include "tegula/conv.h"
#include "tegula/math/integer.h"
#include "tegula/mixer.h"
#include "tegula/ssd.h"

#include "conv/checks.h"
#include "mixer/layer.h"
#include "ssd/checks.h"

namespace tegula {
namespace {

using mixer::Layer;

class Step {
 public:
  explicit Step(const Mamba2MixerStep& step)
      : operands_("mamba2_mixer_step", step.zxbcdt, "zxbcdt"),
        layer_(operands_, step.zxbcdt, step.weights, step.options),
        step_(step) {
    ssd::step_tokens(operands_.named("zxbcdt", step.zxbcdt), layer_.length);
    const Axis batch{"batch", layer_.batch};
    const ssd::PoolEntries entries{batch, batch, step.options.pad_slot};
    ssd::read_pool(operands_, "state", step.state, "slots", step.slots, entries, Axis{"heads", layer_.heads},
                   Axis{"head_dim", layer_.head_dim}, Axis{"state", layer_.state});
    operands_.write("state", step.state);
    const Argument history = operands_.read_floats("conv_state", step.conv_state)
                                 .shape({{"slots", step.state.shape[0]}, {"channels", layer_.channels}, {"size"}});
    conv::checked_history(history, step.conv_state.shape[2], layer_.width);
    operands_.write("conv_state", step.conv_state);
    layer_.write_tokens("out", step.out, {"heads * head_dim", layer_.inner});
  }

  [[nodiscard]] size_t workspace() const { return bytes(layer_.channels) + (has_norm() ? bytes(layer_.inner) : 0); }

  void run(const Context& context) const {
    if (!context.kernel.empty()) require_kernel(context.kernel);
    std::byte* memory = find_workspace("mamba2_mixer_step", context, workspace());
    const Tensor convolved = tokens(memory, layer_.channels);
    const Tensor scanned = has_norm() ? tokens(memory + bytes(layer_.channels), layer_.inner) : step_.out;
    const MixerOptions& options = step_.options;
    const Context plain{.stream = context.stream};

    // Where it can, the scan's step applies the gate, since it does not read the rows that pad a batch.
    const Tensor z = layer_.z(step_.zxbcdt);
    const bool gates_last = has_norm() && options.norm_before_gate;
    causal_conv_step({.state = step_.conv_state,
                      .x = layer_.conv_part(step_.zxbcdt),
                      .weight = step_.weights.conv_weight,
                      .out = convolved,
                      .bias = step_.weights.conv_bias,
                      .silu = options.silu,
                      .slots = step_.slots,
                      .pad_slot = options.pad_slot},
                     plain);
    ssd_step({.state = step_.state,
              .x = layer_.x(convolved),
              .dt = layer_.dt(step_.zxbcdt),
              .A = step_.weights.A,
              .B = layer_.b(convolved),
              .C = layer_.c(convolved),
              .out = layer_.by_head(scanned),
              .D = step_.weights.D,
              .z = gates_last ? std::nullopt : std::optional(layer_.by_head(z)),
              .dt_bias = step_.weights.dt_bias,
              .dt_softplus = true,
              .dt_min = options.dt_min,
              .dt_max = options.dt_max,
              .slots = step_.slots,
              .pad_slot = options.pad_slot},
             {.stream = context.stream, .kernel = context.kernel});
    if (has_norm())
      rms_norm(layer_.norm(scanned, gates_last ? std::optional(z) : std::nullopt), Layer::rows(step_.out), plain);
  }

 private:
  // The scan's step would refuse it too late: after the convolution's state has moved.
  void require_kernel(std::string_view name) const {
    const DeviceInfo device = device_info(step_.zxbcdt.device);
    const auto is_meant = [&](const KernelInfo& kernel) {
      return kernel.operation == "ssd_step" && kernel.device == device.kind && kernel.name == name;
    };
    if (std::ranges::none_of(kernels(), is_meant)) refuse_problem("ssd_step", name, device);
  }

  [[nodiscard]] bool has_norm() const { return step_.weights.norm_weight.has_value(); }

  [[nodiscard]] size_t bytes(int channels) const {
    return round_up(int64_t{layer_.batch} * layer_.length * channels * size_of(step_.out.dtype), 16);
  }

  [[nodiscard]] Tensor tokens(std::byte* memory, int channels) const {
    return {memory, step_.out.dtype, step_.out.device, {layer_.batch, layer_.length, channels}};
  }

  Operands operands_;
  Layer layer_;
  const Mamba2MixerStep& step_;
};

}  // namespace

size_t mamba2_mixer_step_workspace(const Mamba2MixerStep& step) { return Step(step).workspace(); }

void mamba2_mixer_step(const Mamba2MixerStep& step, const Context& context) { Step(step).run(context); }

}  // namespace tegula
