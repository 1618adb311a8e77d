"""mamba_ssm's gated RMS norm."""

import torch
from torch import Tensor

from tegula.norm import rms_norm


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """Return norm(x) * silu(z), or norm(x * silu(z)), in x's type. Under autocast, z's type may differ from it."""
    common = x.dtype if z is None else torch.promote_types(x.dtype, z.dtype)
    gate = None if z is None else z.to(common)
    out = rms_norm(
        x.to(common), weight, bias, z=gate, eps=eps, group_size=group_size, norm_before_gate=norm_before_gate
    )
    return out.to(x.dtype)


class RMSNorm(torch.nn.Module):
    """`rmsnorm_fn` with a weight of its own, and no bias."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.bias = None

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return rmsnorm_fn(x, self.weight, self.bias, z, self.eps, self.group_size, self.norm_before_gate)
