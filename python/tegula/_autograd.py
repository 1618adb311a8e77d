"""The autograd rule of every operation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

Arguments = dict[str, Any]
Backward = Callable[..., Mapping[str, Tensor | None]]

_share_storage = torch._C._is_alias_of  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Rule:
    """What `operator` was told of an operation."""

    name: str
    outputs: Sequence[str]
    writes: Sequence[str]
    backward: Backward | None
    saves: Sequence[str] | None
    keeps: Sequence[str]
    carries: Mapping[str, str]


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def differentiate(rule: Rule, run: Callable[[Arguments], Any], arguments: Arguments, *, traced: bool) -> Any:
    """Return `run(arguments)`, recorded for autograd.

    Where a gradient may come back from a tensor of the caller's, the kernel writes an alias, and `copy_` then gives the
    tensor its history without moving anything. A traced graph may not hold such aliases, so there it is a copy.
    """
    if rule.carries and arguments["initial_slots"] is not None:
        for name, x in arguments.items():
            if name.startswith("initial_") and getattr(x, "requires_grad", False):
                raise ValueError(f"{rule.name}: {name} must not require a gradient if initial_slots is given")
    # Asking whether something is a tensor is slow, so each argument is asked once.
    tensors = {name: x for name, x in arguments.items() if x is not None and isinstance(x, Tensor)}
    options = {name: value for name, value in arguments.items() if name not in tensors}
    states = [name for name, slots in rule.carries.items() if arguments[slots] is None]
    targets = {name: tensors[name] for name in (*rule.outputs, *states) if name in tensors}
    inputs = [
        (name, x) for name, x in tensors.items() if x.requires_grad and name not in targets and name not in rule.carries
    ]
    for name, value in options.items():
        if isinstance(value, (list, tuple)):
            inputs += [(name, x) for x in value if getattr(x, "requires_grad", False)]
    twins = {name: x.detach().clone() if traced else x.detach() for name, x in targets.items()}
    names = [name for name, _ in inputs]
    call = SimpleNamespace(rule=rule, run=run, tensors=tensors, options=options, twins=twins, names=names)
    values = _Recorded.apply(call, *(x for _, x in inputs))  # type: ignore[no-untyped-call]

    count = len(values) - len(rule.carries)
    results = list(values[:count])
    for name, state in zip(rule.carries, values[count:], strict=True):
        if name in targets:
            targets[name].copy_(state)
    for number, name in enumerate(rule.outputs):
        if name in targets:
            results[number] = targets[name].copy_(results[number])
    return tuple(results) if count > 1 else results[0]


class _Recorded(torch.autograd.Function):
    """Returns the operation's results, then the states that it carries."""

    @staticmethod
    def forward(ctx: Any, call: Any, *_inputs: Tensor) -> tuple[Any, ...]:
        ctx.rule, ctx.names, ctx.options = call.rule, call.names, call.options
        saved = _inputs_to_save(call.rule, call.tensors)
        results = as_tuple(call.run({**call.options, **call.tensors, **call.twins}))
        ctx.count, visible = len(results), len(results) - len(call.rule.keeps)
        saved.update(zip(call.rule.keeps, results[visible:], strict=True))
        ctx.mark_non_differentiable(*(x for x in results[visible:] if x is not None))
        ctx.save_for_backward(*saved.values())
        ctx.saved_names = list(saved)
        ctx.blanks = [None if x is None else (x.shape, x.dtype, x.device) for x in results[:visible]]
        ctx.set_materialize_grads(False)
        return *results, *map(call.twins.get, call.rule.carries)

    @staticmethod
    def backward(ctx: Any, *douts: Tensor | None) -> Any:
        rule = ctx.rule
        if rule.backward is None:
            raise NotImplementedError(f"tegula.{rule.name} has no backward pass")
        call = SimpleNamespace(**ctx.options, **dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True)))
        # An unused result's gradient is zeros, while an unused state's stays None.
        filled = [
            torch.zeros(blank[0], dtype=blank[1], device=blank[2]) if dout is None and blank else dout
            for dout, blank in zip(douts, ctx.blanks, strict=False)
        ]
        gradients = rule.backward(call, *filled, *douts[ctx.count :])
        return None, *(gradients[name] for name in ctx.names)


def _inputs_to_save(rule: Rule, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if rule.backward is None:
        return {}
    saved = dict(tensors)
    written = [saved.pop(name) for name in (*rule.outputs, *rule.writes) if name in saved]
    if rule.saves is not None:
        saved = {name: x for name, x in saved.items() if name in rule.saves}
    for other in written:  # Initial and final states may be one tensor.
        saved |= {name: x.clone() for name, x in saved.items() if _share_storage(x, other)}
    return saved


Result = TypeVar("Result")


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, boxed: list[Any], *inputs: object) -> Any:
        ctx.operation = name
        return boxed[0]  # Passed bare, autograd would take it for an input.

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise NotImplementedError(f"tegula.{ctx.operation} has no backward pass")


def forward_only(name: str, result: Result, *inputs: object) -> Result:
    """Return `result`. If an input needs a gradient, a backward pass raises rather than dropping it."""
    if torch.is_grad_enabled():
        for x in inputs:
            if x is not None and getattr(x, "requires_grad", False):
                guarded: Result = _ForwardOnly.apply(name, [result], *inputs)  # type: ignore[no-untyped-call]
                return guarded
    return result
