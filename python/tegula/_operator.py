"""Makes a thin function a PyTorch operator, `torch.ops.tegula.<name>`.

The function's annotations are the schema. Its body is both the kernel and the fake rule, because `native_for` launches
nothing for tensors without data. A plain eager call skips the dispatcher, which would cost more than a small kernel.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from tegula._autograd import Arguments, Backward, Rule, as_tuple, differentiate
from tegula._schema import argument_types, check_types, schema

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_namespace = torch.library.Library("tegula", "DEF")
_any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad

mark_written = torch._C._increment_version
"""Takes tensors. A backward pass that saved one of them earlier then raises, rather than using its new values."""


def operator(
    *,
    outputs: Sequence[str] = (),
    writes: Sequence[str] = (),
    same_dtype: Sequence[str] = (),
    backward: Backward | None = None,
    saves: Sequence[str] | None = None,
    keeps: Sequence[str] = (),
    carries: Mapping[str, str] | None = None,
    private: Mapping[str, Any] | None = None,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Register a function under its name, less any leading underscore.

    Args:
        outputs: For each result, the argument that may say where to write it.
        writes: The other arguments that are written. Only the overload `into` has the optional ones, and `outputs`.
        same_dtype: Tensors that must share a type. If they differ under autocast, the float32 ones are cast.
        backward: Takes the call's arguments as attributes of one object, then the gradient of each result and of each
            of `carries`. Returns gradients by their arguments' names. Without it, a backward pass raises.
        saves: The tensors that `backward` reads; by default all that are not written.
        keeps: Names for the last results, which exist only for `backward`. It finds them beside the arguments.
        carries: States among `writes` that gradients come back from, each with its slots. A pool with slots has none.
        private: What the operator passes for arguments with a leading underscore, in place of their defaults.
    """

    def register(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        kinds, parameters = argument_types(function), inspect.signature(function).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        rule = Rule(
            function.__name__.lstrip("_"), outputs, [*outputs, *writes], backward, saves, keeps, carries or {},
            tensors=frozenset(name for name, kind in kinds.items() if kind in ("Tensor", "Tensor?")),
            tensor_lists=[name for name, kind in kinds.items() if kind == "Tensor[]"],
            call_type=type("Call", (), defaults),
        )  # fmt: skip
        registered = _Operator(function, rule, same_dtype, defaults | dict(private or {}))
        places = [(registered.place_of(name), name) for name in rule.written]

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_intercepted(args[0] if args else None):
                return registered.dispatch(**registered.complete(registered.bind(args, kwargs)))
            try:
                if is_grad_enabled() and _any_requires_grad(*args, **kwargs):
                    result = differentiate(rule, function, registered.bind(args, kwargs), traced=False)
                elif _is_any_autocast_enabled():
                    result = registered.function(**registered.bind(args, kwargs))
                else:
                    result = function(*args, **kwargs)
            except (AttributeError, TypeError):
                check_types(rule.name, kinds, registered.bind(args, kwargs))
                raise
            for place, name in places:
                x = args[place] if place < len(args) else kwargs.get(name)
                if x is not None:
                    mark_written((x,))
            return result

        # torch.compile limits the compilations of one code object, so each operation has its own.
        call.__code__ = call.__code__.replace(co_name=rule.name)
        return functools.wraps(function)(call)

    return register


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether the library may be called directly: nothing traces the call, and no tensor needs a gradient."""
    return not (is_intercepted(tensors[0]) or _needs_gradient(*tensors))


def is_intercepted(x: object) -> bool | int:
    """Whether a call whose first argument is `x` must go through the dispatcher."""
    return (
        is_dynamo_compiling()
        or (x.is_neg() if type(x) is Tensor else isinstance(x, Tensor))
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def _needs_gradient(*values: object) -> bool:
    return is_grad_enabled() and _any_requires_grad(*values)


def _has_tangent(x: object) -> bool:
    return isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None


class _Operator:
    def __init__(
        self, function: Callable[..., Any], rule: Rule, same_dtype: Sequence[str], defaults: Arguments
    ) -> None:
        self.function, self.rule, self.same_dtype, self.defaults = function, rule, same_dtype, defaults
        parameters = inspect.signature(function).parameters.values()
        self.names = {p.name for p in parameters}
        self.positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        self.types = argument_types(function)
        # Inductor miscompiles a call that could write its arguments but is given none, so such calls have an overload.
        self.targets = [name for name in rule.written if self.types[name].endswith("?")]
        self.default = self._define(rule.name, [name for name in self.types if name not in self.targets])
        self.into: Any = self._define(f"{rule.name}.into", list(self.types)) if self.targets else None

    def place_of(self, name: str) -> int:
        """Among the positional arguments, or past them."""
        return [*self.positional, name].index(name)

    def bind(self, args: Sequence[Any], kwargs: Arguments) -> Arguments:
        """Name the arguments that are given, and apply autocast."""
        arguments = dict(zip(self.positional, args, strict=False), **kwargs)
        if len(arguments) != len(args) + len(kwargs):
            self.function(*args, **kwargs)  # Raises Python's own TypeError.
        if is_dynamo_compiling() or _is_any_autocast_enabled():
            tensors = {name: arguments[name] for name in self.same_dtype if isinstance(arguments.get(name), Tensor)}
            if len({x.dtype for x in tensors.values()}) > 1:
                for name, x in tensors.items():
                    if x.dtype == torch.float32 and torch.is_autocast_enabled(x.device.type):
                        arguments[name] = x.to(torch.get_autocast_dtype(x.device.type))
        return arguments

    def complete(self, given: Arguments) -> Arguments:
        arguments = {**self.defaults, **given}
        if set(arguments) != self.names:
            self.function(**given)  # Raises Python's own TypeError.
        return arguments

    def dispatch(self, **arguments: Any) -> Any:
        into = any(arguments[name] is not None for name in self.targets)
        values = [
            list(arguments[name]) if "[]" in kind and arguments[name] is not None else arguments[name]
            for name, kind in self.types.items()
            if into or name not in self.targets
        ]
        if not into:
            return self.default(*values)
        results = list(as_tuple(self.into(*values)))
        for number, name in enumerate(self.rule.outputs):
            if arguments[name] is not None:
                results[number] = arguments[name]
        return tuple(results) if len(results) > 1 else results[0]

    def _define(self, overload: str, names: Sequence[str]) -> Any:
        written = self.rule.written
        _namespace.define(overload + schema(self.function, names, written), tags=(torch.Tag.pt2_compliant_tag,))
        op = getattr(getattr(torch.ops.tegula, self.rule.name), overload.partition(".")[2] or "default")

        def named(args: Sequence[Any]) -> Arguments:
            pairs = zip(names, args, strict=False)
            given = {name: x for name, x in pairs if x is not None or name not in self.defaults}
            return {**dict.fromkeys(self.targets), **self.defaults, **given}

        def kernel(*args: Any) -> Any:
            arguments = named(args)
            return self._unaliased(self.function(**arguments), arguments)

        def autograd(keys: Any, *args: Any) -> Any:
            arguments = named(args)
            if forward_ad._current_level >= 0 and any(map(_has_tangent, tree_leaves(args))):
                raise NotImplementedError(f"tegula.{self.rule.name} has no forward-mode gradient")
            if _needs_gradient(*arguments.values()):
                return self._unaliased(differentiate(self.rule, self.dispatch, arguments, traced=True), arguments)
            mark_written([arguments[name] for name in written if arguments[name] is not None])
            with torch._C._AutoDispatchBelowAutograd():
                return op.redispatch(keys & torch._C._after_autograd_keyset, *args)

        _namespace.impl(overload, kernel, "CompositeExplicitAutograd")
        _namespace.impl(overload, autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(op, kernel, lib=_namespace)
        return op

    def _unaliased(self, result: Any, arguments: Arguments) -> Any:
        """An operator may not return its arguments. An empty tensor stands for an output that the caller gave."""

        def own(x: Any) -> Any:
            name = next((name for name, value in arguments.items() if value is x and x is not None), None)
            return x if name is None else x.new_empty(0) if name in self.rule.outputs else x.clone()

        return tuple(map(own, result)) if isinstance(result, tuple) else own(result)
