"""The gated RMS norm in float64. Autograd through it defines the gradients."""

from torch import Tensor
from torch.nn import functional


def rms_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """Define `tegula.rms_norm`."""
    gate = 1.0 if z is None else functional.silu(z.double())
    groups = (x.double() * (1.0 if norm_before_gate else gate)).unflatten(-1, (-1, group_size or x.shape[-1]))
    out: Tensor = (groups / (groups.square().mean(-1, keepdim=True) + eps).sqrt()).flatten(-2) * weight.double()
    if bias is not None:
        out = out + bias.double()
    return out * gate if norm_before_gate else out
