"""When a layer's weights may be used without calling it."""

from torch import nn

NOT_BARE = "is wrapped, hooked, quantized, sharded or offloaded"


def is_bare(layer: nn.Module, kind: str) -> bool:
    """Whether its class's name ends in `kind`, and calling it would do no more than use its weights."""
    weight = layer._parameters.get("weight")
    return (
        type(layer).__name__.endswith(kind)
        and type(layer).__module__.startswith(("torch.nn.modules.", "transformers.models."))
        and type(weight) is nn.Parameter
        and not weight.is_meta
        and not layer._forward_hooks
        and not layer._forward_pre_hooks
    )
