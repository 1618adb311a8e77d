"""All of a Mamba-2 layer between its two projections: over whole sequences, and as a step for decoding."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tegula._gradients import empty_gradients
from tegula._library import native_for
from tegula._operator import operator
from tegula.ssd import dt_bounds

_DIFFERENTIABLE = (
    "zxbcdt",
    "conv_weight",
    "conv_bias",
    "dt_bias",
    "A",
    "D",
    "norm_weight",
    "initial_conv_states",
    "initial_states",
)


def mamba2_mixer(
    zxbcdt: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    dt_bias: Tensor | None,
    A: Tensor,
    D: Tensor | None,
    *,
    groups: int = 1,
    norm_weight: Tensor | None = None,
    eps: float = 1e-5,
    norm_group_size: int | None = None,
    norm_before_gate: bool = False,
    silu: bool = True,
    dt_limit: Sequence[float] = (0.0, math.inf),
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_conv_states: Tensor | None = None,
    initial_states: Tensor | None = None,
    initial_slots: Tensor | None = None,
    final_conv_states: Tensor | None = None,
    final_states: Tensor | None = None,
    final_slots: Tensor | None = None,
    pad_slot: int = -1,
    kernel: str | None = None,
) -> Tensor:
    """Run the convolution, the scan and the gate or gated norm, and return [batch, length, heads * head_dim].

        z, xBC, dt = split(zxbcdt)
        x, B, C = split(causal_conv(xBC, conv_weight, conv_bias))
        y = ssd_scan(x, dt, A, B, C, D=D, dt_bias=dt_bias, dt_softplus=True)
        out = y * silu(z) if norm_weight is None else rms_norm(y, norm_weight, z=z)

    Gradients go to zxbcdt, the weights and the initial states, and come from the final states too. A pool with slots
    has none. Of the activations, only zxbcdt is saved, and y if there is a norm.

    Args:
        zxbcdt: [batch, length, heads * head_dim + channels + heads] in float32, float16 or bfloat16. For packed tokens,
            leave the batch axis off it and seq_idx.
        conv_weight, conv_bias: [channels, width] and [channels], with channels = heads * head_dim + 2 * groups * state.
        dt_bias, A, D, dt_limit: As in `ssd_scan`. A gives the number of heads.
        norm_weight, eps, norm_before_gate: As in `rms_norm`.
        norm_group_size: Left out, heads * head_dim // groups.
        silu: As in `causal_conv`.
        cu_seqlens, seq_idx, initial_states, final_states: As in `ssd_scan`.
        initial_conv_states, final_conv_states: As the states of `causal_conv`.
        initial_slots, final_slots, pad_slot: As in `ssd_scan`, for both kinds of state.
        kernel: Forces the scan's kernel.
    """
    return mixer_and_scan(
        zxbcdt, conv_weight, conv_bias, dt_bias, A, D, norm_weight, initial_conv_states, initial_states, initial_slots,
        cu_seqlens, seq_idx, final_conv_states, final_states, final_slots,
        groups, silu, dt_limit, eps, norm_group_size, norm_before_gate, pad_slot, kernel,
    )[0]  # fmt: skip


@operator(writes=["conv_state", "state"])
def mamba2_mixer_step(
    conv_state: Tensor,
    state: Tensor,
    zxbcdt: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    dt_bias: Tensor | None,
    A: Tensor,
    D: Tensor | None,
    *,
    groups: int = 1,
    norm_weight: Tensor | None = None,
    eps: float = 1e-5,
    norm_group_size: int | None = None,
    norm_before_gate: bool = False,
    silu: bool = True,
    dt_limit: Sequence[float] = (0.0, math.inf),
    slots: Tensor | None = None,
    pad_slot: int = -1,
    kernel: str | None = None,
) -> Tensor:
    """Advance both states in place by one token of `mamba2_mixer`, or a few, and return the output.

    Args:
        conv_state: [slots, channels, size]: the latest inputs, oldest first. The size is at least width - 1.
        state: [slots, heads, head_dim, state].
        zxbcdt: [batch, values] or [batch, tokens, values]. The output has the same leading axes.
        slots: [batch] distinct slots. Left out, row i has slot i.
        pad_slot: A row with this slot, or one outside the pools, changes no state. It gives zeros, unless
            `norm_before_gate` meets a z that is not finite.
        kernel: Forces the kernel of `ssd_step`.

    The other arguments are those of `mamba2_mixer`.
    """
    out = _new_output("mamba2_mixer_step", zxbcdt, conv_weight, A)
    dt_min, dt_max = dt_bounds("mamba2_mixer_step", dt_limit)
    native_for(zxbcdt).run_mamba2_mixer_step(
        conv_state, state, _even(zxbcdt), conv_weight, conv_bias, dt_bias, A, D, norm_weight, out, slots,
        groups, silu, dt_min, dt_max, eps, norm_group_size, norm_before_gate, pad_slot, kernel,
    )  # fmt: skip
    return out


def _backward(call: Any, dout: Tensor, dfinal_conv: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor | None]:
    gradients = _mamba2_mixer_backward(
        dout, dfinal_conv, dfinal, None if call.norm_weight is None else call.scanned, call.zxbcdt, call.conv_weight,
        call.conv_bias, call.dt_bias, call.A, call.D, call.norm_weight, call.initial_conv_states, call.initial_states,
        call.initial_slots, call.cu_seqlens, call.seq_idx, call.groups, call.silu, call.dt_limit, call.eps,
        call.norm_group_size, call.norm_before_gate, call.pad_slot, call.kernel,
    )  # fmt: skip
    return dict(zip(_DIFFERENTIABLE, gradients, strict=True))


@operator(
    writes=["final_conv_states", "final_states"],
    backward=_backward,
    keeps=["scanned"],
    carries={"final_conv_states": "final_slots", "final_states": "final_slots"},
)
def _mamba2_mixer(
    zxbcdt: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    dt_bias: Tensor | None,
    A: Tensor,
    D: Tensor | None,
    norm_weight: Tensor | None = None,
    initial_conv_states: Tensor | None = None,
    initial_states: Tensor | None = None,
    initial_slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    final_conv_states: Tensor | None = None,
    final_states: Tensor | None = None,
    final_slots: Tensor | None = None,
    groups: int = 1,
    silu: bool = True,
    dt_limit: Sequence[float] = (0.0, math.inf),
    eps: float = 1e-5,
    norm_group_size: int | None = None,
    norm_before_gate: bool = False,
    pad_slot: int = -1,
    kernel: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output; and the scan's output, which has no gradient, and is empty if there is no norm."""
    out = _new_output("mamba2_mixer", zxbcdt, conv_weight, A)
    scanned = out.new_empty(0 if norm_weight is None else out.shape)
    dt_min, dt_max = dt_bounds("mamba2_mixer", dt_limit)
    native_for(zxbcdt).run_mamba2_mixer(
        _even(zxbcdt), conv_weight, conv_bias, dt_bias, A, D, norm_weight, initial_conv_states, initial_states,
        initial_slots, cu_seqlens, seq_idx, _new_convolved(zxbcdt, conv_weight),
        None if norm_weight is None else scanned, out, final_conv_states, final_states, final_slots,
        groups, silu, dt_min, dt_max, eps, norm_group_size, norm_before_gate, pad_slot, kernel,
    )  # fmt: skip
    return out, scanned


mixer_and_scan = _mamba2_mixer


@operator()
def _mamba2_mixer_backward(
    dout: Tensor,
    dfinal_conv: Tensor | None,
    dfinal: Tensor | None,
    scanned: Tensor | None,
    zxbcdt: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    dt_bias: Tensor | None,
    A: Tensor,
    D: Tensor | None,
    norm_weight: Tensor | None,
    initial_conv_states: Tensor | None,
    initial_states: Tensor | None,
    initial_slots: Tensor | None,
    cu_seqlens: Tensor | None,
    seq_idx: Tensor | None,
    groups: int,
    silu: bool,
    dt_limit: Sequence[float],
    eps: float,
    norm_group_size: int | None,
    norm_before_gate: bool,
    pad_slot: int,
    kernel: str | None,
) -> tuple[
    Tensor, Tensor, Tensor | None, Tensor | None, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None
]:
    weights = (conv_weight, conv_bias, dt_bias, A, D, norm_weight)
    initial = (initial_conv_states, initial_states)
    gradients = empty_gradients(zxbcdt, *weights, *(initial if initial_slots is None else (None, None)), dense=True)
    native_for(zxbcdt).run_mamba2_mixer_backward(
        _even(zxbcdt), *weights, *initial, initial_slots, cu_seqlens, seq_idx, _new_convolved(zxbcdt, conv_weight),
        scanned, dout.contiguous(), dfinal_conv, dfinal, *gradients, _new_convolved(zxbcdt, conv_weight),
        groups, silu, *dt_limit, eps, norm_group_size, norm_before_gate, pad_slot, kernel,
    )  # fmt: skip
    return gradients


def _new_output(name: str, zxbcdt: Tensor, conv_weight: Tensor, A: Tensor) -> Tensor:
    """Wrong sizes are for the library to refuse."""
    try:
        *tokens, values = zxbcdt.shape
        inner = values - conv_weight.shape[0] - A.shape[0]
    except (AttributeError, IndexError, ValueError):
        raise ValueError(f"{name}: zxbcdt, conv_weight and A must be tensors with axes, found otherwise") from None
    return zxbcdt.new_empty((*tokens, max(inner, 0)))


def _new_convolved(zxbcdt: Tensor, conv_weight: Tensor) -> Tensor:
    return zxbcdt.new_empty((*zxbcdt.shape[:-1], conv_weight.shape[0]))


def _even(tokens: Tensor) -> Tensor:
    """A copy, if one stride does not step through the tokens of all rows."""
    if tokens.dim() != 3 or 1 in tokens.shape[:2] or tokens.stride(0) == tokens.shape[1] * tokens.stride(1):
        return tokens
    return tokens.contiguous()
