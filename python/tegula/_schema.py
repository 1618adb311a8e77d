"""Turns a function's annotations into an operator's schema, and holds arguments against it."""

import collections.abc
import inspect
import numbers
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

_TYPES = {torch.Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str", torch.dtype: "ScalarType"}
_INSTANCES: dict[str, tuple[type, str]] = {
    "Tensor": (torch.Tensor, "a tensor"),
    "SymInt": (numbers.Integral, "an integer"),
    "SymInt[]": (collections.abc.Sequence, "a sequence of integers"),
    "float": (numbers.Real, "a number"),
    "bool": (int, "True or False"),
    "str": (str, "a string"),
    "ScalarType": (torch.dtype, "a dtype"),
}


def argument_types(function: Callable[..., Any]) -> dict[str, str]:
    """Give each argument's type in a schema's notation. Names with a leading underscore are not the operator's."""
    hints = typing.get_type_hints(function)
    return {name: _type(hint) for name, hint in hints.items() if name != "return" and not name.startswith("_")}


def schema(function: Callable[..., Any], names: Collection[str], written: Collection[str]) -> str:
    """Declare the arguments `names`, and the results. A default that a schema cannot spell becomes None."""
    kinds, parameters = argument_types(function), inspect.signature(function).parameters
    arguments = []
    for number, name in enumerate(names):
        kind, default = kinds[name], parameters[name].default
        if name in written:
            kind = kind.replace("Tensor", f"Tensor(a{number}!)")
        if name == "kernel":
            name = "kernel_name"  # Inductor passes arguments by name to a function that has a `kernel` of its own.
        if default is inspect.Parameter.empty:
            arguments.append(f"{kind} {name}")
        elif isinstance(default, int):
            arguments.append(f"{kind} {name}={default}")
        else:
            arguments.append(f"{kind.removesuffix('?')}? {name}=None")

    result = typing.get_type_hints(function)["return"]
    results = () if result is types.NoneType else typing.get_args(result) or (result,)
    return f"({', '.join(arguments)}) -> ({', '.join(map(_type, results))})"


def check_types(operation: str, kinds: Mapping[str, str], arguments: Mapping[str, Any]) -> None:
    """Refuse an argument that is not of its type in `kinds`, by its name."""
    for name, value in arguments.items():
        kind = kinds.get(name, "")
        wanted, words = _INSTANCES.get(kind.removesuffix("?"), (object, ""))
        if not isinstance(value, wanted) and not (value is None and kind.endswith("?")):
            raise ValueError(f"{operation}: {name} must be {words}, found {type(value).__name__}") from None


def _type(hint: Any) -> str:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):  # The first alternative stands for all.
        return _type(parts[0]) + "?" * (types.NoneType in parts)
    if origin is collections.abc.Sequence:
        return f"{_type(parts[0])}[]"
    return _TYPES[type(parts[0]) if origin is typing.Literal else hint]
