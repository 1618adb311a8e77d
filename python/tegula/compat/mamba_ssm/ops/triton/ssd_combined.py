"""The Mamba-2 scan and the whole mixer under mamba_ssm's names."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tegula import _library
from tegula._autograd import forward_only
from tegula._operator import is_plain
from tegula.compat.causal_conv1d.causal_conv1d_interface import is_silu
from tegula.mixer import mixer_and_scan
from tegula.norm import rms_norm
from tegula.ssd import dt_bounds, ssd_scan


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, float("inf")),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Return the output, then the final states and the `varlen` states if they were asked for.

    `chunk_size` is ignored. `cu_seqlens` resets nothing: it says where to take the `varlen` states, of which an empty
    sequence's is zeros. Those have no gradient.
    """
    if x.dim() != 4:
        raise ValueError(f"mamba_chunk_scan_combined: x must have 4 axes, found shape {list(x.shape)}")
    if return_varlen_states and (cu_seqlens is None or len(x) != 1):
        raise ValueError("mamba_chunk_scan_combined: return_varlen_states needs cu_seqlens and a batch of 1")

    batch, _, heads, head_dim = x.shape
    state_shape = (heads, head_dim, B.shape[-1])
    final = varlen = last_tokens = None
    if return_final_states:
        final = torch.empty(batch, *state_shape, dtype=torch.float32, device=x.device)
    if return_varlen_states and cu_seqlens is not None:
        last_tokens = torch.where(cu_seqlens.diff() > 0, cu_seqlens[1:] - 1, -1)
        varlen = x.new_zeros((len(last_tokens), *state_shape), dtype=state_dtype or C.dtype)
    dtype = x.dtype
    if B.dtype is not dtype or C.dtype is not dtype or (z is not None and z.dtype is not dtype):
        B, C, z = B.to(dtype), C.to(dtype), None if z is None else z.to(dtype)
    if not is_plain(x, dt, A, B, C, D, z, dt_bias, initial_states):
        out = ssd_scan(
            x, dt, A, B, C, D=D, z=z, dt_bias=dt_bias, dt_softplus=dt_softplus, dt_limit=dt_limit, seq_idx=seq_idx,
            initial_states=initial_states, final_states=final, save_positions=last_tokens, saved_states=varlen,
        )  # fmt: skip
        varlen = None if varlen is None else forward_only("ssd_scan's varlen state", varlen, out)
    else:  # Going through `ssd_scan` would add to the host time.
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        dt_min, dt_max = dt_bounds("mamba_chunk_scan_combined", dt_limit)
        _library.native.run_ssd_scan(
            x, dt, A, B, C, out, D, z, dt_bias, dt_softplus, dt_min, dt_max, None, seq_idx,
            initial_states, None, final, None, last_tokens, varlen, None, -1, None,
        )  # fmt: skip
    if final is None and varlen is None:
        return out
    return tuple(result for result in (out, final, varlen) if result is not None)


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: Sequence[float] = (0.0, float("inf")),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float | None = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Run the mixer, put the SwiGLU of any leading MLP pair in front, and project. Final states follow if asked for.

    `chunk_size` and `state_dtype` are ignored. Autocast applies to the projection.
    """
    name = "mamba_split_conv1d_scan_combined"
    head_dim = headdim if D.dim() == 1 else D.shape[-1]
    if head_dim is None:
        raise ValueError(f"{name}: headdim must be given if D has one value a head, found None")
    if outproj_weight is None and outproj_bias is not None:
        raise ValueError(f"{name}: outproj_bias needs outproj_weight, found None")
    heads, channels = A.shape[0], conv1d_weight.shape[0]
    inner = heads * head_dim
    pair = zxbcdt.shape[-1] - (inner + channels + heads)
    if zxbcdt.dim() != 3 or pair < 0 or pair % 2 != 0:
        expected = f"[batch, length, 2 * mlp + {inner + channels + heads}]"
        raise ValueError(f"{name}: zxbcdt must have shape {expected}, found {list(zxbcdt.shape)}")

    final = None
    if return_final_states:
        state = max(channels - inner, 0) // max(2 * ngroups, 1)
        final = zxbcdt.new_empty((zxbcdt.shape[0], heads, head_dim, state), dtype=torch.float32)
    eps = 1e-6 if rmsnorm_eps is None else rmsnorm_eps
    out, scanned = mixer_and_scan(
        zxbcdt[..., pair:] if pair else zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, rmsnorm_weight,
        initial_states=initial_states, seq_idx=seq_idx, final_states=final, groups=ngroups,
        silu=is_silu(name, activation), dt_limit=dt_limit, eps=eps, norm_before_gate=norm_before_gate,
    )  # fmt: skip
    if pair:
        values, gate = zxbcdt[..., :pair].chunk(2, -1)
        out = torch.cat([values * functional.silu(gate), out], -1)
    if outproj_weight is not None and rmsnorm_weight is not None and not pair and outproj_weight.requires_grad:
        project: Callable[..., Tensor] = _Projection.apply
        norm = {"eps": eps, "group_size": inner // ngroups, "norm_before_gate": norm_before_gate}
        out = project(out, outproj_weight, outproj_bias, scanned, zxbcdt.detach()[..., :inner], rmsnorm_weight, norm)
    elif outproj_weight is not None:
        out = functional.linear(out, outproj_weight, outproj_bias)
    return out if final is None else (out, final)


class _Projection(torch.autograd.Function):
    """`linear` of the norm's output. It does not save that, but works it out again from what the mixer saves."""

    @staticmethod
    def forward(ctx: Any, normed: Tensor, weight: Tensor, bias: Tensor | None, *norm: Any) -> Tensor:
        *inputs, ctx.options = norm
        ctx.save_for_backward(weight, *inputs)
        return functional.linear(normed, weight, bias)

    @staticmethod
    def backward(ctx: Any, *douts: Tensor) -> Any:
        weight, scanned, z, norm_weight = ctx.saved_tensors
        rows = douts[0].flatten(0, 1)
        normed = rms_norm(scanned, norm_weight, z=z, **ctx.options).flatten(0, 1)
        dweight = rows.T @ normed.to(rows.dtype)
        del normed
        dbias = rows.sum(0) if ctx.needs_input_grad[2] else None
        gradients = (douts[0] @ weight.to(rows.dtype), dweight, dbias)
        return *forward_only("mamba2_mixer_backward", gradients, weight, *douts), None, None, None, None
