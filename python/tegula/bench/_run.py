"""Measures rows."""

import functools
import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tegula._info import device_name
from tegula.bench._limits import limits
from tegula.bench._row import Call, Row
from tegula.bench._timing import input_sets, peak_mib, time_calls, time_eagerly, time_queuing


@dataclass(frozen=True)
class Result:
    name: str
    us: float | None
    """None if the call failed."""
    floor_us: float
    peers_us: dict[str, float]
    errors: dict[str, str]
    """Why a column has no time, by its title."""
    mib: dict[str, float] = field(default_factory=dict)
    """Peak GPU memory, by title, for the rows that show it."""
    tokens: int | None = None
    host_us: float | None = None
    neighbour: "Result | None" = None

    @property
    def distance(self) -> float:
        """The time over the floor; with a neighbour, as a multiple of its own. Infinite if the call failed."""
        if self.us is None:
            return math.inf
        return self.us / self.floor_us / (self.neighbour.distance if self.neighbour else 1)


def measure(row: Row, device: torch.device | str, *, kernel: str | None = None, peers: bool = True) -> Result:
    """Time one row. A call that is refused, or runs out of memory, is reported in the result."""
    device = torch.device(device)
    floor_us = limits(device).floor_us(row.work)

    def ours(inputs: Any) -> Call:
        call = row.prepare(inputs)
        return call if kernel is None else functools.partial(call, kernel=kernel)

    times: dict[str, float] = {}
    errors: dict[str, str] = {}
    mib: dict[str, float] = {}
    host_us = None
    sets: list[Any] = []
    count = 1 if row.tokens else input_sets(device, row.work.read + row.work.written)
    for title, prepare in {"tegula": ours, **(row.peers if peers else {})}.items():
        try:
            sets = sets or [row.inputs() for _ in range(count)]
            if row.tokens:
                times[title] = time_eagerly(prepare(sets[0]), device)
            else:
                times[title] = time_calls([prepare(inputs) for inputs in sets], device)
            if row.shows_host and prepare is ours and device.type == "cuda":
                host_us = time_queuing(prepare(sets[0]), device)
            if row.h100_peer_mib is not None and device.type == "cuda":
                mib[title] = peak_mib(prepare(sets[0]), device)
        except Exception as error:  # Peers raise all kinds, and one bad cell must not cost the whole table.
            first_line = str(error).partition("\n")[0]
            errors[title] = f"{type(error).__name__}: {first_line}"
    if row.h100_peer_us is not None and "H100" in device_name(device):
        times["recorded peer"] = row.h100_peer_us
        if row.h100_peer_mib is not None:
            mib["recorded peer"] = row.h100_peer_mib
    return Result(row.name, times.pop("tegula", None), floor_us, times, errors, mib, row.tokens, host_us)


def run(
    rows: Iterable[Row], device: torch.device | str, *, kernel: str | None = None, peers: bool = True
) -> list[Result]:
    """Time each row, with a line of progress on standard error."""
    rows = list(rows)
    results = []
    neighbours: dict[str, Result] = {}
    for number, row in enumerate(rows, 1):
        print(f"[{number}/{len(rows)}] {row.name} ... ", end="", file=sys.stderr, flush=True)
        result = measure(row, device, kernel=kernel, peers=peers)
        if tuned := row.neighbour:
            if tuned.name not in neighbours:
                neighbours[tuned.name] = measure(tuned, device, peers=False)
            result = replace(result, neighbour=neighbours[tuned.name])
        print("failed" if result.us is None else f"{result.us:.1f} us", file=sys.stderr)
        results.append(result)
    return results
