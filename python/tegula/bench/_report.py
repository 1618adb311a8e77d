"""Results as a table, or as JSON."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict

import torch

from tegula._columns import columns
from tegula._info import build_info, device_name
from tegula.bench._limits import limits
from tegula.bench._run import Result


def table(results: Sequence[Result]) -> str:
    """A line for each row, then each operation's geometric mean against its fastest peers, then any errors."""
    peers = list(dict.fromkeys(title for result in results for title in result.peers_us))
    lines = [["row", "tegula us", "floor us", "of limit", *(f"{title} us" for title in peers), "speed-up"]]
    speed_ups: dict[str, list[float]] = {}
    for result in results:
        share = speed_up = "-"
        if result.us is not None:
            share = f"{result.floor_us / result.us:.0%}"
            if result.peers_us:
                ratio = min(result.peers_us.values()) / result.us
                speed_ups.setdefault(result.name.partition("/")[0], []).append(ratio)
                speed_up = f"{ratio:.2f}x"
        peer_times = (_time(result.peers_us.get(title)) for title in peers)
        lines.append([result.name, _time(result.us), _time(result.floor_us), share, *peer_times, speed_up])

    lines = lines if peers else [line[:-1] for line in lines]
    for title in dict.fromkeys(title for result in results for title in result.mib):
        _add_column(lines, f"{title} MiB", [result.mib.get(title) for result in results])
    if any(result.host_us for result in results):
        _add_column(lines, "host us", [result.host_us for result in results])
    if any(result.tokens for result in results):
        _add_column(lines, "tegula tokens/s", [1e6 * r.tokens / r.us if r.tokens and r.us else None for r in results])
    if any(result.neighbour for result in results):
        _add_column(lines, "vs neighbour", [result.distance for result in results], ".2f")

    notes = [
        f"{operation}: {statistics.geometric_mean(ratios):.2f}x the fastest peer (geometric mean of {len(ratios)})"
        for operation, ratios in speed_ups.items()
    ]
    notes += [f"{r.name}: {title} failed with {error}" for r in results for title, error in r.errors.items()]
    return "\n".join([columns(lines), *notes])


def to_json(results: Sequence[Result], device: torch.device | str) -> str:
    """The results, with the build, the device and its limits."""
    record = {
        "build": build_info()._asdict(),
        "torch": torch.__version__,
        "device": device_name(torch.device(device)),
        "limits": asdict(limits(device)),
        "rows": [asdict(result) for result in results],
    }
    return json.dumps(record, indent=2)


def _add_column(lines: list[list[str]], title: str, values: Sequence[float | None], form: str = ".0f") -> None:
    for line, cell in zip(lines, [title, *("-" if x is None else format(x, form) for x in values)], strict=True):
        line.append(cell)


def _time(us: float | None) -> str:
    return "-" if us is None else f"{us:.1f}"
