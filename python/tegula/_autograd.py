"""The autograd rule of every operation."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

Arguments = dict[str, Any]
Backward = Callable[..., Mapping[str, Tensor | None]]

_share_storage = torch._C._is_alias_of  # type: ignore[attr-defined]


@dataclass(frozen=True, slots=True)
class Rule:
    """What `operator` was told of an operation, and what follows from its signature."""

    name: str
    outputs: Sequence[str]
    written: Sequence[str]
    """`outputs`, and then `writes`."""
    backward: Backward | None
    saves: Sequence[str] | None
    keeps: Sequence[str]
    carries: Mapping[str, str]
    tensors: frozenset[str]
    tensor_lists: Sequence[str]
    call_type: type
    """Has each argument's default as an attribute."""


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def differentiate(rule: Rule, run: Callable[..., Any], arguments: Arguments, *, traced: bool) -> Any:
    """Return `run(**arguments)`, recorded for autograd. Arguments that keep their defaults may be left out.

    Where a gradient may come back from a tensor of the caller's, the kernel writes an alias, and `copy_` then gives the
    tensor its history without moving anything. A traced graph may not hold such aliases, so there it is a copy.
    """
    # A small training step spends most of its time on the host, so each argument is looked at once.
    options, read, targets, written, names, inputs = {}, {}, {}, [], [], []
    for name, x in arguments.items():
        if x is None or name not in rule.tensors or not isinstance(x, Tensor):
            options[name] = x
        elif name not in rule.written:
            read[name] = x
            if x.requires_grad:
                names.append(name)
                inputs.append(x)
        else:
            written.append(x)
            if name in rule.outputs or (name in rule.carries and arguments.get(rule.carries[name]) is None):
                targets[name] = x
            elif x.requires_grad and rule.backward is None:
                inputs.append(x)
            elif x.requires_grad:
                raise ValueError(f"{rule.name}: {name} must not require a gradient, since none comes back from it")
    for name in rule.tensor_lists:
        inputs += arguments[name]
    if arguments.get("initial_slots") is not None:
        for name in names:
            if name.startswith("initial_"):
                raise ValueError(f"{rule.name}: {name} must not require a gradient if initial_slots is given")

    saved = _to_save(rule, read, written)
    if targets:
        arguments = arguments | {name: x.detach().clone() if traced else x.detach() for name, x in targets.items()}
    states = [name for name in rule.carries if name in targets]
    values = _Recorded.apply(_Call(rule, run, arguments, options, saved, names, states), *inputs)  # type: ignore[no-untyped-call]

    count = len(values) - len(states)
    results = values[:count]
    if targets:
        for name, state in zip(states, values[count:], strict=True):
            targets[name].copy_(state)
        given = itertools.zip_longest(results, rule.outputs)
        results = tuple(targets[name].copy_(x) if name in targets else x for x, name in given)
    return results if count > 1 else results[0]


def _to_save(rule: Rule, read: dict[str, Tensor], written: Sequence[Tensor]) -> dict[str, Tensor]:
    if rule.backward is None:
        return {}
    saved = read if rule.saves is None else {name: x for name, x in read.items() if name in rule.saves}
    for other in written:  # Initial and final states may be one tensor.
        saved |= {name: x.clone() for name, x in saved.items() if _share_storage(x, other)}
    return saved


@dataclass(slots=True)
class _Call:
    rule: Rule
    run: Callable[..., Any]
    arguments: Arguments
    options: Arguments
    """The arguments that are not tensors."""
    saved: dict[str, Tensor]
    names: Sequence[str]
    """Of the arguments that get a gradient."""
    states: Sequence[str]
    """Those of `Rule.carries` that a gradient comes back from."""


class _Recorded(torch.autograd.Function):
    """Returns the operation's results, then its states."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *_inputs: Tensor) -> tuple[Any, ...]:
        rule, saved = call.rule, call.saved
        results = shown = as_tuple(call.run(**call.arguments))
        if rule.keeps:
            shown, kept = results[: -len(rule.keeps)], results[-len(rule.keeps) :]
            saved.update(zip(rule.keeps, kept, strict=True))
            ctx.mark_non_differentiable(*kept)
        ctx.save_for_backward(*saved.values())
        ctx.set_materialize_grads(False)
        blanks = [None if x is None else (x.shape, x.dtype, x.device) for x in shown]
        ctx.notes = rule, call.options, list(saved), call.names, call.states, blanks
        return *results, *map(call.arguments.get, call.states)

    @staticmethod
    def backward(ctx: Any, *douts: Tensor | None) -> Any:
        rule, options, saved_names, names, states, blanks = ctx.notes
        if rule.backward is None:
            raise NotImplementedError(f"tegula.{rule.name} has no backward pass")
        call = rule.call_type()
        vars(call).update(zip(saved_names, ctx.saved_tensors, strict=True), **options)
        # An unused result's gradient is zeros, while an unused state's stays None.
        filled = list(douts[: len(blanks)])
        for number, blank in enumerate(blanks):
            if filled[number] is None and blank:
                filled[number] = torch.zeros(blank[0], dtype=blank[1], device=blank[2])
        dstates = dict(zip(states, douts[-len(states) :], strict=True)) if states else {}
        gradients = rule.backward(call, *filled, *map(dstates.get, rule.carries))
        return None, *map(gradients.__getitem__, names)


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
