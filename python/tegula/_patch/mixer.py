"""The Mamba-2 mixers of transformers, with tegula's kernels between their two projections."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from tegula._patch.layers import NOT_BARE, is_bare
from tegula.conv import causal_conv
from tegula.mixer import mamba2_mixer, mamba2_mixer_step
from tegula.norm import rms_norm
from tegula.ssd import ssd_scan

CLASSES = {
    "BambaMixer",
    "FalconH1Mixer",
    "GraniteMoeHybridMambaLayer",
    "Mamba2Mixer",
    "NemotronHMamba2Mixer",
    "Zamba2MambaMixer",
}
EFFECT = "runs the fused mixer"

_NO_LIMIT = (0.0, math.inf)


def resembles(module: nn.Module) -> bool:
    return hasattr(module, "A_log") and hasattr(module, "conv1d")


def obstacle(module: Any) -> str | None:
    if module.activation not in ("silu", "swish"):
        return f"its activation is {module.activation}, not silu"
    if not 2 <= module.conv_kernel_size <= 4:
        return f"its convolution is {module.conv_kernel_size} wide, not 2 to 4"
    if not is_bare(module.conv1d, "Conv1d"):
        return f"conv1d {NOT_BARE}"
    if not isinstance(module.norm, nn.Identity) and not is_bare(module.norm, "RMSNormGated"):
        return f"norm {NOT_BARE}"
    return "its weights are float64" if module.conv1d.weight.dtype == torch.float64 else None


def apply(module: Any) -> None:
    # Under a device map, accelerate's `forward` moves the inputs and then calls `_old_forward`.
    setattr(module, "_old_forward" if hasattr(module, "_hf_hook") else "forward", functools.partial(_forward, module))


def _forward(
    module: Any, hidden_states: Tensor, cache_params: Any = None, attention_mask: Tensor | None = None, **options: Any
) -> Any:
    if obstacle(module):  # The model has changed since it was patched.
        return type(module).forward(module, hidden_states, cache_params, attention_mask, **options)
    dtype = hidden_states.dtype
    if attention_mask is not None:
        hidden_states = hidden_states * attention_mask[:, :, None].to(dtype)
    if type(module).__name__ == "FalconH1Mixer":
        projected = module.in_proj(hidden_states * module.ssm_in_multiplier) * module.mup_vector
    else:
        projected = module.in_proj(hidden_states)
    mixed = between_projections(module, projected, cache_params, attention_mask, options.get("seq_idx"))
    return module.out_proj(mixed.to(dtype))


def between_projections(
    module: Any, projected: Tensor, cache: Any = None, mask: Tensor | None = None, seq_idx: Tensor | None = None
) -> Tensor:
    """Run the convolution, the scan and the gated norm, and bring the cache up to date."""
    conv, width = module.conv1d, module.conv_kernel_size
    weights = (conv.weight.squeeze(1), conv.bias, module.dt_bias, -module.A_log.float().exp(), module.D)
    options = {"groups": module.n_groups, **_norm_options(module)}
    limit = module.time_step_limit
    conv_state = state = None
    if cache is not None and cache.has_previous_state(module.layer_idx):
        layer = cache.layers[module.layer_idx]
        conv_state, state = layer.conv_states[0], layer.recurrent_states[0]
        if projected.shape[1] == 1:
            if not torch.is_grad_enabled() and mask is None and not layer.record_past:
                return mamba2_mixer_step(conv_state, state, projected, *weights, **options)
            limit = _NO_LIMIT  # The stock step has none.
        conv_state = conv_state[..., 1 - width :]
        if torch.is_grad_enabled():  # A backward pass reads them after the cache has moved on.
            conv_state, state = conv_state.clone(), state.clone()

    final = None
    if cache is not None:
        shape = (len(projected), module.num_heads, module.head_dim, module.ssm_state_size)
        final = projected.new_empty(shape, dtype=torch.float32)
    options |= {"initial_conv_states": conv_state, "initial_states": state, "final_states": final}
    run = mamba2_mixer if mask is None else functools.partial(_masked_mixer, mask)
    out = run(projected, *weights, dt_limit=limit, seq_idx=seq_idx, **options)

    if cache is not None:
        inputs = projected.narrow(-1, module.intermediate_size, module.conv_dim).mT
        latest = inputs if cache.layers[module.layer_idx].record_past else inputs[..., -width:]
        cache.update_conv_state(latest, module.layer_idx, conv_kernel_size=width)
        cache.update_recurrent_state(final, module.layer_idx)
    return out


def _norm_options(module: Any) -> dict[str, Any]:
    norm = module.norm
    if isinstance(norm, nn.Identity):
        return {}
    # Each family's norm has only the attributes in which it differs from Mamba2's.
    own = vars(norm)
    return {
        "norm_weight": norm.weight,
        "eps": norm.variance_epsilon,
        "norm_group_size": own.get("group_size", module.intermediate_size // own.get("n_groups", 1)),
        "norm_before_gate": own.get("norm_before_gate", False),
    }


def _masked_mixer(
    mask: Tensor,
    projected: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    *,
    groups: int,
    seq_idx: Tensor | None,
    initial_conv_states: Tensor | None,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    norm_group_size: int | None = None,
    norm_before_gate: bool = False,
    **scan_options: Any,
) -> Tensor:
    """`mamba2_mixer` in its three parts, because padding is zeroed again after the convolution."""
    heads, channels = len(A), len(conv_weight)
    inner = projected.shape[-1] - channels - heads
    z, xBC, dt = projected.split([inner, channels, heads], dim=-1)
    xBC = causal_conv(xBC, conv_weight, conv_bias, seq_idx=seq_idx, initial_states=initial_conv_states)
    x, B, C = (xBC * mask[:, :, None].to(xBC.dtype)).split([inner, *[(channels - inner) // 2] * 2], dim=-1)
    y = ssd_scan(
        x.unflatten(-1, (heads, -1)), dt, A, B.unflatten(-1, (groups, -1)), C.unflatten(-1, (groups, -1)),
        D=D, z=z.unflatten(-1, (heads, -1)) if norm_weight is None else None, dt_bias=dt_bias, dt_softplus=True,
        seq_idx=seq_idx, **scan_options,
    ).flatten(2)  # fmt: skip
    if norm_weight is None:
        return y
    return rms_norm(y, norm_weight, z=z, eps=eps, group_size=norm_group_size, norm_before_gate=norm_before_gate)
