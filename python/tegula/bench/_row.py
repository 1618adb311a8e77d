"""What a benchmark row is, and where rows come from."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from types import ModuleType
from typing import Any

import torch

from tegula import compat
from tegula.bench import operations

Call = Callable[..., object]
"""One whole public call, with its arguments bound. tegula's own calls also take `kernel=`."""

PYTORCH_PEERS = {"PyTorch fp32": torch.float32, "PyTorch bf16": torch.bfloat16}
"""The columns of plain PyTorch on a CPU, and the types of their products. Which is faster depends on the processor."""


@dataclass(frozen=True)
class Work:
    """The least that any implementation must do."""

    read: int
    """Bytes."""
    written: int
    flops: int = 0
    """Operations in matrix products; a multiply-add counts as two."""
    dtype: torch.dtype = torch.bfloat16
    """The type of their factors."""

    def trained(self) -> "Work":
        """With the backward pass, which reads the inputs again and the outputs' gradients, and writes the inputs'."""
        return Work(2 * self.read + self.written, self.written + self.read, 3 * self.flops, self.dtype)


@dataclass(frozen=True)
class Row:
    """One call to time. A row holds no tensors, so listing rows is free."""

    name: str
    work: Work
    inputs: Callable[[], Any]
    """Makes a new set of random inputs on the device."""
    prepare: Callable[[Any], Call]
    """Binds tegula's call to one set. What an engine does once a step for all layers goes here, untimed."""
    peers: Mapping[str, Callable[[Any], Call]] = field(default_factory=dict)
    """The same for each peer, by the title of its column."""
    h100_peer_us: float | None = None
    """The fastest peer's recorded time on an H100, shown on that device only."""
    h100_peer_mib: float | None = None
    """Likewise its peak memory. With this, the row shows tegula's."""
    tokens: int | None = None
    """For a whole model, the tokens of a call. It is then timed as a user runs it: eagerly, on the wall clock."""
    stand_in: Callable[[Any], Call] | None = None
    """Like `prepare`, for the same call through `tegula.compat`."""
    shows_host: bool = False
    """Whether to time, on a GPU, how long the host takes to queue an eager call."""
    neighbour: "Row | None" = None
    """A tuned row of about the same work, to hold this one against."""


def import_peer(name: str) -> ModuleType | None:
    """Import another library's module. None if it does not load, or if the name leads to tegula's stand-in."""
    try:
        module = importlib.import_module(name)
    except (ImportError, OSError):
        return None
    return None if compat.is_stand_in(module) else module


def operation_modules() -> dict[str, ModuleType]:
    names = (module.name for module in pkgutil.iter_modules(operations.__path__))
    return {name: importlib.import_module(f"{operations.__name__}.{name}") for name in names}


def rows(device: torch.device | str, *patterns: str, models: bool = False) -> list[Row]:
    """List the rows for a device, named `operation/row`; with `patterns`, those whose name contains one of them.

    Patterns may hold the shell's wildcards. With `models`, the rows are whole models, which need transformers.
    """
    if models:
        found = list(importlib.import_module("tegula.bench._models").rows(torch.device(device)))
    else:
        found = [
            replace(row, name=f"{name}/{row.name}")
            for name, module in operation_modules().items()
            for row in module.rows(torch.device(device))
        ]
    return select(found, *patterns)


def shapes(device: torch.device | str) -> list[Row]:
    """List real models' shapes, each with its `neighbour`."""
    return [
        replace(row, name=f"{name}/{row.name}", neighbour=replace(tuned, name=f"{name}/{tuned.name}"))
        for name, module in operation_modules().items()
        if hasattr(module, "shapes")
        for row, tuned in module.shapes(torch.device(device))
    ]


def select(found: Iterable[Row], *patterns: str) -> list[Row]:
    return [row for row in found if any(fnmatchcase(row.name, f"*{pattern}*") for pattern in patterns or [""])]
