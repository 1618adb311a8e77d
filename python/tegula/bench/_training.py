"""A training step as one call."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


class Training:
    """Runs a function's forward and backward pass, and returns the gradients of all its floating-point arguments."""

    def __init__(self, function: Callable[..., Any], arguments: Mapping[str, Any], dout: Tensor) -> None:
        self.function, self.dout = function, dout
        self.leaves = {
            name: x.detach().requires_grad_()
            for name, x in arguments.items()
            if isinstance(x, Tensor) and x.is_floating_point()
        }
        self.arguments = {**arguments, **self.leaves}

    def __call__(self, **options: Any) -> object:
        with torch.enable_grad():
            out = self.function(**self.arguments, **options)
        return torch.autograd.grad(out[0] if isinstance(out, tuple) else out, list(self.leaves.values()), self.dout)
