"""Calls whose sizes, types, strides, offsets and options are all drawn from one seed."""

import itertools
import math
import random

import pytest
import torch
from gradient_cases import DTYPES
from mla_cases import FORMATS, make_call, make_sparse_call
from ssd_cases import scan_inputs


def seeds(count):
    return pytest.mark.parametrize("seed", range(count))


class Draw(random.Random):
    def __init__(self, backend, seed):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.backend = backend
        # A tuned kernel needs every tensor to suit it, which independent draws would seldom give.
        self.is_orderly = seed % 2 == 0

    def flag(self):
        return self.random() < 0.5

    def size(self, most):
        return 8 * self.randint(1, most // 8) if self.is_orderly or self.flag() else self.randint(1, most)

    def cuts(self, length, most=4):
        """The starts of a few pieces, some of which may be empty, and the end."""
        return [0, *sorted(self.choices(range(length + 1), k=self.randint(1, most - 1))), length]

    def indices(self, values):
        return torch.tensor(values, dtype=self.choice([torch.int32, torch.int64]), device=self.backend.device)

    def placed(self, x, *, whole_rows=False):
        """A copy of `x` at an offset, with its axes in some order, and NaN in its gaps."""
        free = x.dim() - (whole_rows or self.is_orderly or self.random() < 0.75)
        order = [*self.sample(range(free), free), *range(free, x.dim())] if self.flag() else range(x.dim())
        offset, pad = (self.choice([0, 16] if self.is_orderly else [0, 1, 2, 3, 8]) for _ in range(2))
        strides, span = [0] * x.dim(), 1
        for depth, axis in enumerate(reversed(order)):
            strides[axis] = span
            span = span * max(x.shape[axis], 1) + (pad if depth == 0 else 0)
        return x.new_full((offset + span,), math.nan).as_strided(x.shape, strides, offset).copy_(x)

    def normal(self, *shape, dtype=None):
        return self.placed(torch.randn(shape, device=self.backend.device).to(dtype or self.choice(DTYPES)))

    def packing(self, batch, length):
        """The arguments that cut rows into sequences, and the number of states that goes with them."""
        kind = self.choice(["none", "seq_idx", "cu_seqlens" if batch == 1 else "none"])
        if kind == "cu_seqlens":
            cuts = self.cuts(length)
            return {kind: self.indices(cuts)}, len(cuts) - 1
        rows = [labels(self.cuts(length)) for _ in range(batch)]
        return ({kind: self.indices(rows)} if kind == "seq_idx" else {}), batch

    def convolution(self, batch, length):
        channels, dtype, width = self.size(80), self.choice(DTYPES), self.choice([2, 3, 4, 4])
        x, weight = self.normal(batch, length, channels, dtype=dtype), self.normal(channels, width)
        if self.is_orderly:
            weight = torch.randn(channels, width, dtype=dtype, device=x.device)
        bias = self.normal(channels, dtype=weight.dtype) if self.flag() else None
        return {"x": x, "weight": weight, "bias": bias, "silu": self.flag()}

    def recurrence(self, batch, length):
        groups, dtype = self.randint(1, 2), torch.bfloat16 if self.is_orderly else self.choice(DTYPES)
        heads, head_dim = groups * self.randint(1, 2), self.size(72)
        case = scan_inputs(self.backend, batch, length, heads, head_dim, self.size(72), groups, dtype, gate=self.flag())
        if self.flag():
            case["D"] = self.normal(heads, head_dim, dtype=torch.float32)
        if self.flag():
            case["dt_limit"] = (0.05, 1.0)
        return {name: self.placed(x) if torch.is_tensor(x) else x for name, x in case.items()}

    def states(self, case, count, dtype=torch.float32):
        return self.normal(count, *case["x"].shape[-2:], case["B"].shape[-1], dtype=dtype)

    def attention(self, *, sparse=False, **options):
        format = self.choice(FORMATS) if self.flag() else "plain"
        options |= {"format": format, "heads": self.choice([1, 5, 16, 24, 70])}
        options["dtype"] = self.choice([torch.bfloat16, torch.float16])
        if sparse:
            rows = (self.randint(1, 2), self.randint(1, 2))
            return make_sparse_call(self.backend.device, rows, self.randint(2, 150), slots=200, **options)
        lengths = [self.randint(0, 200) for _ in range(self.randint(1, 3))]
        options.setdefault("page_size", self.choice([1, 7, 16, 64]))
        return make_call(self.backend.device, lengths, queries=self.randint(1, 2), **options)


def labels(cuts):
    return [number for number, (begin, end) in enumerate(itertools.pairwise(cuts)) for _ in range(begin, end)]
