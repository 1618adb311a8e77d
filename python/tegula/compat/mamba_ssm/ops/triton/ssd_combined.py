"""The Mamba-2 scan under mamba_ssm's name.

`mamba_split_conv1d_scan_combined` is absent, so transformers runs its own convolution and norm around this scan.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tegula import _library
from tegula._autograd import forward_only
from tegula._operator import is_plain
from tegula.ssd import ssd_scan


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
        _library.native.run_ssd_scan(
            x, dt, A, B, C, out, D, z, dt_bias, dt_softplus, *dt_limit, None, seq_idx,
            initial_states, None, final, None, last_tokens, varlen, None, -1, None,
        )  # fmt: skip
    if final is None and varlen is None:
        return out
    return tuple(result for result in (out, final, varlen) if result is not None)
