"""Rows drawn at random, to find the shapes that tuning has missed."""

import random
from collections.abc import Sequence
from dataclasses import replace

import torch

from tegula.bench._interfaces import INTERFACES, interfaces_of, through
from tegula.bench._row import Row, operation_modules

TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float8_e4m3fn: "e4m3"}


class Dice(random.Random):
    def size(self, most: int, least: int = 1) -> int:
        """Every order of magnitude is as likely."""
        return round(least * float((max(most, least) / least) ** self.random()))

    def dtype(self) -> torch.dtype:
        return self.choices([torch.bfloat16, torch.float16, torch.float32], [4, 1, 1])[0]

    def rows(self, most_tokens: int) -> tuple[int, int]:
        """A batch and a length."""
        tokens = self.size(most_tokens, 16)
        batch = self.size(min(tokens // 64, 64))
        return batch, tokens // batch

    def margin(self) -> int:
        """The other columns of a projection. They hold a value for each head, so few heads put its rows out of line."""
        return self.choice([128, 128, 128, 20, 10, 5])


def sweep(device: torch.device | str, count: int, seed: int = 0, interfaces: Sequence[str] = INTERFACES) -> list[Row]:
    """Draw `count` rows, from the operations in turn. A row's problem depends only on the seed and its number.

    Each takes one of `interfaces`; or Python's, if it has none of them.
    """
    device = torch.device(device)
    most_bytes = 2**32 if device.type == "cuda" else 2**26
    modules = list(operation_modules().items())
    rows = []
    for number in range(count):
        name, module = modules[number % len(modules)]
        dice = Dice(f"{seed} {number}")
        row = module.draw(device, dice, most_bytes)
        interface = dice.choice([each for each in interfaces_of(row) if each in interfaces] or ["python"])
        rows.append(through(replace(row, name=f"{name}/#{number} {row.name}"), interface))
    return rows
