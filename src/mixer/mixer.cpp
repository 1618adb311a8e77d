// The mixer over whole sequences. Its stages run one after another, on slices of the packed tensors.
#include "tegula/mixer.h"

#include "tegula/conv.h"
#include "tegula/ssd.h"

#include "mixer/layer.h"
#include "ssd/pools.h"

namespace tegula {
namespace {

using mixer::Layer;

std::optional<StatePool> pool(const std::optional<Tensor>& states, const std::optional<Tensor>& slots) {
  return states ? std::optional(StatePool{*states, slots}) : std::nullopt;
}

// What both passes check, and the calls that they share.
class Stages {
 protected:
  Stages(std::string_view operation, const Mamba2Mixer& mixer)
      : operands_(operation, mixer.zxbcdt, "zxbcdt"),
        layer_(operands_, mixer.zxbcdt, mixer.weights, mixer.options),
        mixer_(mixer),
        conv_{.x = layer_.conv_part(mixer.zxbcdt),
              .weight = mixer.weights.conv_weight,
              .bias = mixer.weights.conv_bias,
              .silu = mixer.options.silu,
              .cu_seqlens = mixer.cu_seqlens,
              .seq_idx = mixer.seq_idx,
              .initial = pool(mixer.initial.conv, mixer.initial.slots),
              .pad_slot = mixer.options.pad_slot} {
    if (mixer.cu_seqlens)
      sequences_ = operands_.read_starts(*mixer.cu_seqlens, layer_.batch, mixer.seq_idx.has_value());
    if (mixer.seq_idx) {
      operands_.read_indices("seq_idx", *mixer.seq_idx).shape({{"batch", layer_.batch}, {"length", layer_.length}});
    }
    read_states("initial_conv_states", mixer.initial.conv, "initial_states", mixer.initial.scan, "initial_slots",
                mixer.initial.slots);
    if (mixer.scanned.has_value() != mixer.weights.norm_weight.has_value()) {
      refuse(operation, "scanned and norm_weight must be given together, found only one");
    }
  }

  void read_states(std::string_view conv_name, const std::optional<Tensor>& conv, std::string_view scan_name,
                   const std::optional<Tensor>& scan, std::string_view slots_name = {},
                   const std::optional<Tensor>& slots = {}) {
    const auto entries = ssd::PoolEntries::of(conv_, layer_.batch, sequences_);
    if (conv)
      ssd::read_pool(operands_, conv_name, *conv, slots_name, slots, entries, channels(),
                     Axis{"width - 1", layer_.width - 1});
    if (scan)
      ssd::read_pool(operands_, scan_name, *scan, slots_name, slots, entries, Axis{"heads", layer_.heads},
                     Axis{"head_dim", layer_.head_dim}, Axis{"state", layer_.state});
    if (slots && !conv && !scan) refuse(operands_.operation(), slots_name, " needs states, found none");
  }

  [[nodiscard]] Axis channels() const { return {"channels", layer_.channels}; }
  [[nodiscard]] Axis inner() const { return {"heads * head_dim", layer_.inner}; }

  // Without a norm, the scan applies the gate.
  [[nodiscard]] std::optional<Tensor> gate_of(const Tensor& packed) const {
    return mixer_.scanned ? std::nullopt : std::optional(layer_.by_head(layer_.z(packed)));
  }

  [[nodiscard]] SsdScan scan(const Tensor& out = {}, const MixerStates& final = {}) const {
    return {.x = layer_.x(mixer_.convolved),
            .dt = layer_.dt(mixer_.zxbcdt),
            .A = mixer_.weights.A,
            .B = layer_.b(mixer_.convolved),
            .C = layer_.c(mixer_.convolved),
            .out = out,
            .D = mixer_.weights.D,
            .z = gate_of(mixer_.zxbcdt),
            .dt_bias = mixer_.weights.dt_bias,
            .dt_softplus = true,
            .dt_min = mixer_.options.dt_min,
            .dt_max = mixer_.options.dt_max,
            .cu_seqlens = mixer_.cu_seqlens,
            .seq_idx = mixer_.seq_idx,
            .initial = pool(mixer_.initial.scan, mixer_.initial.slots),
            .final = pool(final.scan, final.slots),
            .pad_slot = mixer_.options.pad_slot};
  }

  [[nodiscard]] RmsNorm norm(const Tensor& scanned) const { return layer_.norm(scanned, layer_.z(mixer_.zxbcdt)); }

  Operands operands_;
  Layer layer_;
  const Mamba2Mixer& mixer_;
  CausalConv conv_;
  int sequences_ = 0;
};

class Forward : Stages {
 public:
  Forward(const Mamba2Mixer& mixer, const Tensor& out, const MixerStates& final)
      : Stages("mamba2_mixer", mixer), out_(out), final_(final) {
    read_states("final_conv_states", final.conv, "final_states", final.scan, "final_slots", final.slots);
    const auto address = [](const std::optional<Tensor>& states) { return states ? &*states : nullptr; };
    if (final.conv) operands_.write("final_conv_states", *final.conv, {address(mixer.initial.conv)});
    if (final.scan) operands_.write("final_states", *final.scan, {address(mixer.initial.scan)});
    layer_.write_tokens("convolved", mixer.convolved, channels());
    if (mixer.scanned) layer_.write_tokens("scanned", *mixer.scanned, inner());
    layer_.write_tokens("out", out, inner());
  }

  [[nodiscard]] size_t workspace(std::string_view kernel) const { return ssd_scan_workspace(whole_scan(), kernel); }

  void run(const Context& context, const Context& unforced) const {
    causal_conv(conv_, mixer_.convolved, pool(final_.conv, final_.slots), unforced);
    ssd_scan(whole_scan(), context);
    if (mixer_.scanned) rms_norm(norm(*mixer_.scanned), Layer::rows(out_), unforced);
  }

 private:
  [[nodiscard]] SsdScan whole_scan() const { return scan(layer_.by_head(mixer_.scanned.value_or(out_)), final_); }

  const Tensor& out_;
  const MixerStates& final_;
};

class Backward : Stages {
 public:
  Backward(const Mamba2Mixer& mixer, const Mamba2MixerGradients& gradients)
      : Stages("mamba2_mixer_backward", mixer), d_(gradients) {
    if (mixer.scanned) layer_.read_tokens("scanned", *mixer.scanned, inner());
    layer_.read_tokens("dout", d_.out, inner());
    read_states("dfinal_conv", d_.final_conv, "dfinal", d_.final_scan);
    layer_.write_tokens("convolved", mixer.convolved, channels());
    layer_.write_tokens("dconvolved", d_.convolved, channels());
    layer_.write_tokens("dzxbcdt", d_.zxbcdt, {"width", mixer.zxbcdt.shape[2]});
    operands_.write_like("dconv_weight", d_.weights.conv_weight, mixer.weights.conv_weight);
    operands_.write_like("dconv_bias", d_.weights.conv_bias, mixer.weights.conv_bias);
    operands_.write_like("ddt_bias", d_.weights.dt_bias, mixer.weights.dt_bias);
    operands_.write_like("dA", d_.weights.A, mixer.weights.A);
    operands_.write_like("dD", d_.weights.D, mixer.weights.D);
    operands_.write_like("dnorm_weight", d_.weights.norm_weight, mixer.weights.norm_weight);
    ssd::write_dinitial(operands_, d_.initial_conv, conv_.initial);
    ssd::write_dinitial(operands_, d_.initial_scan, pool(mixer.initial.scan, mixer.initial.slots));
  }

  [[nodiscard]] size_t workspace(std::string_view kernel) const {
    return std::max({mixer_.scanned ? rms_norm_backward_workspace(norm(*mixer_.scanned), norm_gradients()) : 0,
                     ssd_scan_backward_workspace(scan(), scan_gradients(), kernel),
                     causal_conv_backward_workspace(conv_, conv_gradients())});
  }

  void run(const Context& context, const Context& unforced) const {
    if (mixer_.scanned) rms_norm_backward(norm(*mixer_.scanned), norm_gradients(), unforced);
    causal_conv(conv_, mixer_.convolved, {}, unforced);
    ssd_scan_backward(scan(), scan_gradients(), context);
    causal_conv_backward(conv_, conv_gradients(), unforced);
  }

 private:
  // y's gradient waits where x's goes at the end.
  [[nodiscard]] Tensor dy() const {
    return mixer_.scanned ? Layer::columns(d_.zxbcdt, layer_.inner, layer_.inner) : d_.out;
  }

  [[nodiscard]] RmsNormGradients norm_gradients() const {
    return {.out = Layer::rows(d_.out),
            .x = Layer::rows(dy()),
            .weight = d_.weights.norm_weight.value_or(Tensor{}),
            .z = Layer::rows(layer_.z(d_.zxbcdt))};
  }

  [[nodiscard]] SsdScanGradients scan_gradients() const {
    return {.out = layer_.by_head(dy()),
            .final = d_.final_scan,
            .x = layer_.x(d_.convolved),
            .dt = layer_.dt(d_.zxbcdt),
            .A = d_.weights.A,
            .B = layer_.b(d_.convolved),
            .C = layer_.c(d_.convolved),
            .D = d_.weights.D,
            .z = gate_of(d_.zxbcdt),
            .dt_bias = d_.weights.dt_bias,
            .initial = d_.initial_scan};
  }

  [[nodiscard]] CausalConvGradients conv_gradients() const {
    return {.out = d_.convolved,
            .final = d_.final_conv,
            .x = layer_.conv_part(d_.zxbcdt),
            .weight = d_.weights.conv_weight,
            .bias = d_.weights.conv_bias,
            .initial = d_.initial_conv};
  }

  const Mamba2MixerGradients& d_;
};

// A forced kernel or a workspace that will not do is refused before the first stage writes.
void run(std::string_view operation, const auto& pass, const Context& context) {
  if (!context.allocate) {
    find_workspace(operation, context, pass.workspace(context.kernel));
  } else if (!context.kernel.empty()) {
    std::ignore = pass.workspace(context.kernel);
  }
  pass.run(context, {.stream = context.stream, .workspace = context.workspace, .allocate = context.allocate});
}

}  // namespace

size_t mamba2_mixer_workspace(const Mamba2Mixer& mixer, const Tensor& out, const MixerStates& final,
                              std::string_view kernel) {
  return Forward(mixer, out, final).workspace(kernel);
}

void mamba2_mixer(const Mamba2Mixer& mixer, const Tensor& out, const MixerStates& final, const Context& context) {
  run("mamba2_mixer", Forward(mixer, out, final), context);
}

size_t mamba2_mixer_backward_workspace(const Mamba2Mixer& mixer, const Mamba2MixerGradients& gradients,
                                       std::string_view kernel) {
  return Backward(mixer, gradients).workspace(kernel);
}

void mamba2_mixer_backward(const Mamba2Mixer& mixer, const Mamba2MixerGradients& gradients, const Context& context) {
  run("mamba2_mixer_backward", Backward(mixer, gradients), context);
}

}  // namespace tegula
