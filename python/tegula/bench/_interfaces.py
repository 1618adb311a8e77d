"""The same row through another of the ways to reach its kernels."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tegula import _library
from tegula.bench._row import Call, Row
from tegula.bench._training import Training

INTERFACES = ("python", "c++", "compat", "compiled")


def interfaces_of(row: Row) -> list[str]:
    return [name for name in INTERFACES if name != "compat" or row.stand_in]


def through(row: Row, interface: str) -> Row:
    """A row that reaches the kernels through one of `interfaces_of(row)`, and also shows the host's time."""
    ways = {"python": row.prepare, "c++": _replayed(row), "compat": row.stand_in, "compiled": _compiled(row)}
    prepare = ways.get(interface)
    if prepare is None:
        raise ValueError(f"interface must be one of {', '.join(interfaces_of(row))}, found {interface!r}")
    return replace(row, name=f"{row.name} ({interface})", prepare=prepare, shows_host=True)


class _Recorder:
    """Stands in for the library, and notes each call of it."""

    def __init__(self) -> None:
        self.library = _library.native
        self.calls: list[Call] = []

    def __getattr__(self, name: str) -> Call:
        def record(*arguments: object) -> object:
            self.calls.append(functools.partial(getattr(self.library, name), *arguments))
            return self.calls[-1]()

        return record


def _replayed(row: Row) -> Callable[[Any], Call]:
    """Only the C++ calls behind their bindings, into outputs that are already there."""

    def prepare(inputs: Any) -> Call:
        call, recorder = row.prepare(inputs), _Recorder()
        _library.native = recorder
        try:
            call()
        finally:
            _library.native = recorder.library
        return lambda: [recorded() for recorded in recorder.calls]

    return prepare


def _compiled(row: Row) -> Callable[[Any], Call]:
    @functools.cache
    def reset() -> None:
        torch.compiler.reset()  # Rows share code, and PyTorch gives up on code that it has compiled a few times.

    def prepare(inputs: Any) -> Call:
        reset()
        compile = functools.partial(torch.compile, dynamic=False, fullgraph=True)
        call: Any = row.prepare(inputs)
        if isinstance(call, Training):
            return Training(compile(call.function), call.arguments, call.dout)
        return functools.partial(compile(call.func), *call.args, **call.keywords)

    return prepare
