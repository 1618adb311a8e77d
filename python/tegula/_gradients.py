"""What the backward passes share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tegula._autograd import forward_only


def needs_gradient(*inputs: object) -> bool:
    if torch.is_grad_enabled():
        for x in inputs:  # A generator would take twice the time, in every call that decodes.
            if x is not None and getattr(x, "requires_grad", False):
                return True
    return False


def steady_states(name: str, initial: Tensor | None, slots: Tensor | None, *written: Tensor | None) -> Tensor | None:
    """Return initial states that a backward pass can still read, since a call may write its states over them."""
    if slots is not None and needs_gradient(initial):
        raise ValueError(f"{name}: initial_states must not require a gradient if initial_slots is given")
    return initial if initial is None or all(states is None for states in written) else initial.clone()


def tie(given: Tensor | None, alias: Tensor | None) -> None:
    """Give the caller's tensor the history of its alias. PyTorch copies nothing between the two."""
    if given is not None and alias is not None:
        given.copy_(alias)


def empty_gradients(*inputs: Tensor | None, dense: bool = False) -> tuple[Tensor | None, ...]:
    """Each keeps its input's order of axes in memory, unless `dense`."""
    order = torch.contiguous_format if dense else torch.preserve_format
    return tuple(None if x is None else torch.empty_like(x, memory_format=order) for x in inputs)


def first_order(name: str, gradients: tuple[Tensor | None, ...], inputs: Sequence[object]) -> tuple[Tensor | None, ...]:
    """Return `gradients`, tied to `inputs` so that differentiating them again raises rather than giving zeros."""
    return forward_only(f"{name}'s gradient", gradients, *inputs)
