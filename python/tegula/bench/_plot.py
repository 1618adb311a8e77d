"""Results as a chart."""

from collections.abc import Sequence
from pathlib import Path

from tegula.bench._run import Result


def plot(results: Sequence[Result], path: Path | str, title: str = "") -> None:
    """Draw a bar for tegula and for each peer in every row: the floor divided by its time. This needs matplotlib."""
    from matplotlib.figure import Figure

    times = [{"tegula": result.us, **result.peers_us} for result in results]
    contenders = list(dict.fromkeys(name for row in times for name in row))
    bars: dict[str, list[tuple[float, float, float]]] = {name: [] for name in contenders}
    middles, place = [], 0.0
    for result, row in zip(results, times, strict=True):
        middles.append(place + (len(row) - 1) / 2)
        for name, us in row.items():
            if us is not None:
                bars[name].append((place, 100 * result.floor_us / us, us))
            place += 1
        place += 0.8

    figure = Figure(figsize=(10, 1.6 + 0.16 * place), layout="constrained")
    axes = figure.subplots()
    for name, drawn in bars.items():
        group = axes.barh([bar[0] for bar in drawn], [bar[1] for bar in drawn], height=0.9, label=name)
        axes.bar_label(group, [f"{bar[2]:,.1f} µs" for bar in drawn], padding=3, fontsize=7)
    axes.axvline(100, color="black", linestyle="--", linewidth=1, label="floor")
    axes.set_yticks(middles, [result.name for result in results], fontsize=8)
    axes.set(title=title, xlabel="% of the device's limit (longer is faster)", ylim=(place - 0.8, -1))
    axes.margins(x=0.1)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=150)
