"""Rows drawn at random, to find the shapes that tuning has missed."""

import random
from dataclasses import replace

import torch

from tegula.bench._row import Row, operation_modules


class Dice(random.Random):
    def size(self, most: int, least: int = 1) -> int:
        """Every order of magnitude is as likely."""
        return round(least * float((max(most, least) / least) ** self.random()))


def sweep(device: torch.device | str, count: int, seed: int = 0) -> list[Row]:
    """Draw `count` rows, from the operations in turn. A row depends only on the seed and its number."""
    device = torch.device(device)
    most_bytes = 2**32 if device.type == "cuda" else 2**26
    modules = [(name, module) for name, module in operation_modules().items() if hasattr(module, "draw")]
    rows = []
    for number in range(count):
        name, module = modules[number % len(modules)]
        row = module.draw(device, Dice(f"{seed} {number}"), most_bytes)
        rows.append(replace(row, name=f"{name}/#{number} {row.name}"))
    return rows
