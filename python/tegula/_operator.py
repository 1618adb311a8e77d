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
from torch.compiler import is_dynamo_compiling

from tegula._autograd import Arguments, Backward, Rule, as_tuple, differentiate
from tegula._schema import argument_types, schema

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_namespace = torch.library.Library("tegula", "DEF")
_any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad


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
        rule = Rule(function.__name__.lstrip("_"), outputs, writes, backward, saves, keeps, carries or {})
        registered = _Operator(function, rule, same_dtype)
        registered.defaults.update(private or {})

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_intercepted(args[0] if args else None):
                return registered.dispatch(registered.bind(args, kwargs))
            if (is_grad_enabled() and _any_requires_grad(*args, **kwargs)) or _is_any_autocast_enabled():
                return registered.run_eagerly(registered.bind(args, kwargs))
            return function(*args, **kwargs)

        # torch.compile limits the compilations of one code object, so each operation has its own.
        call.__code__ = call.__code__.replace(co_name=rule.name)
        return functools.wraps(function)(call)

    return register


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether the library may be called directly: nothing traces the call, and no tensor needs a gradient."""
    return not (is_intercepted(tensors[0]) or _needs_gradient(*tensors))


def is_intercepted(x: object) -> bool | int:
    subclass = type(x) is not Tensor and isinstance(x, Tensor)
    return is_dynamo_compiling() or subclass or _len_torch_dispatch_stack() or _is_tracing()


def _needs_gradient(*values: object) -> bool:
    return is_grad_enabled() and _any_requires_grad(*values)


class _Operator:
    def __init__(self, function: Callable[..., Any], rule: Rule, same_dtype: Sequence[str]) -> None:
        self.function, self.rule, self.same_dtype = function, rule, same_dtype
        parameters = inspect.signature(function).parameters.values()
        self.names = {p.name for p in parameters}
        self.positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.types = argument_types(function)
        # Inductor miscompiles a call that could write its arguments but is given none, so such calls have an overload.
        self.targets = [*rule.outputs, *(name for name in rule.writes if self.types[name].endswith("?"))]
        self.default = self._define(rule.name, [name for name in self.types if name not in self.targets])
        self.into: Any = self._define(f"{rule.name}.into", list(self.types)) if self.targets else None

    def bind(self, args: Sequence[Any], kwargs: Arguments) -> Arguments:
        """Name every argument, and apply autocast."""
        arguments = {**self.defaults, **dict(zip(self.positional, args, strict=False)), **kwargs}
        misplaced = len(args) > len(self.positional) or any(name in kwargs for name in self.positional[: len(args)])
        if misplaced or set(arguments) != self.names:
            self.function(*args, **kwargs)  # Raises Python's own TypeError.
        tensors = {name: arguments[name] for name in self.same_dtype if isinstance(arguments.get(name), Tensor)}
        if len({x.dtype for x in tensors.values()}) > 1:
            for name, x in tensors.items():
                if x.dtype == torch.float32 and torch.is_autocast_enabled(x.device.type):
                    arguments[name] = x.to(torch.get_autocast_dtype(x.device.type))
        return arguments

    def run_eagerly(self, arguments: Arguments) -> Any:
        if _needs_gradient(*arguments.values()):
            return differentiate(self.rule, lambda given: self.function(**given), arguments, traced=False)
        return self.function(**arguments)

    def dispatch(self, arguments: Arguments) -> Any:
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
        written = [*self.rule.outputs, *self.rule.writes]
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
            if _needs_gradient(*arguments.values()):
                return self._unaliased(differentiate(self.rule, self.dispatch, arguments, traced=True), arguments)
            torch.autograd.graph.increment_version([arguments[n] for n in written if arguments[n] is not None])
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
