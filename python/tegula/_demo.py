"""Runs both main operations at a real model's shapes, against their float64 definitions."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tegula import bench
from tegula._columns import columns
from tegula._info import device_name
from tegula.reference import mla, ssd


class Job(NamedTuple):
    title: str
    row: str
    """The benchmark row that makes its inputs."""
    reference: Callable[..., Any]
    most_error: float


JOBS = {
    "cpu": [
        Job("MLA decode: DeepSeek V3, 16 heads, 8192 tokens", "mla/v3-tp8-single", mla.mla_decode, 4e-3),
        Job("Scan: Mamba-2 130M, 2048 tokens", "ssd/mamba2-130m 1x2048", ssd.ssd_scan, 3e-3),
    ],
    "cuda": [
        Job("MLA decode: DeepSeek V3, 16 heads, 128 x 8192 tokens", "mla/v3-tp8-large", mla.mla_decode, 4e-3),
        Job("Scan: Mamba-2 2.7B, 8 x 4096 tokens", "ssd/mamba2-2.7b 8x4096", ssd.ssd_scan, 3e-3),
    ],
}


def run(device: torch.device) -> bool:
    """Print each job's error, time and share of the device's limit. Return whether all errors are within bounds."""
    print(f"{device_name(device)}: {bench.limits(device)}\n", flush=True)
    rows = {row.name: row for row in bench.rows(device)}
    lines = [["", "error vs float64", "time", "of limit"]]
    failures = []
    for job in JOBS[device.type]:
        error = _relative_error(rows[job.row], job.reference)
        if not error <= job.most_error:
            failures.append(f"{job.title}: the error must be at most {job.most_error:.0e}")
        result = bench.measure(rows[job.row], device, peers=False)
        if result.us is None:
            raise RuntimeError(result.errors["tegula"])
        lines.append([job.title, f"{error:.1e}", f"{result.us / 1e3:.3f} ms", f"{result.floor_us / result.us:.0%}"])

    print(columns(lines))
    for failure in failures:
        print(failure, file=sys.stderr)
    return not failures


def _relative_error(row: bench.Row, reference: Callable[..., Any]) -> float:
    call = row.prepare(row.inputs())
    assert isinstance(call, functools.partial)
    # A reference takes the same arguments, less those that only steer the kernels.
    options = {name: value for name, value in call.keywords.items() if name in inspect.signature(reference).parameters}
    found, expected = (x[0] if isinstance(x, tuple) else x for x in (call(), reference(*call.args, **options)))
    return float((found.double() - expected).norm() / expected.norm())
