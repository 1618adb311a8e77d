"""causal-conv1d's two functions. Their tensors have channels before tokens."""

from torch import Tensor

from tegula.conv import causal_conv, causal_conv_step


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Convolve x of [batch, channels, length]. The output keeps its layout."""
    if x.dim() != 3:
        raise ValueError(f"causal_conv1d_fn: x must have shape [batch, channels, length], found {list(x.shape)}")
    final = final_states_out if return_final_states else None
    if return_final_states and final is None:
        final = x.new_empty(len(x), weight.shape[-1] - 1, x.shape[1]).mT
    silu = is_silu("causal_conv1d_fn", activation)
    out = causal_conv(x.mT, weight, bias, silu=silu, seq_idx=seq_idx, initial_states=initial_states, final_states=final)
    return out.mT if final is None else (out.mT, final)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Advance `conv_state` in place by x of [batch, channels] or [batch, channels, tokens]."""
    silu = is_silu("causal_conv1d_update", activation)
    tokens = x.mT if x.dim() == 3 else x
    out = causal_conv_step(
        conv_state, tokens, weight, bias, silu=silu, slots=conv_state_indices, positions=cache_seqlens
    )
    return out.mT if x.dim() == 3 else out


def is_silu(function: str, activation: str | None) -> bool:
    if activation not in {None, "silu", "swish"}:
        raise NotImplementedError(f"{function}: activation must be None, 'silu' or 'swish', found {activation!r}")
    return activation is not None
