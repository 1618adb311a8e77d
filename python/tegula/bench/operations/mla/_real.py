"""The shapes of real models, each at the size of a tuned row."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch

from tegula.bench import Row
from tegula.bench.operations.mla._dense import Shape
from tegula.bench.operations.mla._sparse import SparseShape
from tegula.bench.operations.mla._tuned import CPU_DENSE, CPU_SPARSE, DENSE, SPARSE

AnyShape = TypeVar("AnyShape", Shape, SparseShape)
Pair = tuple[Shape, Shape] | tuple[SparseShape, SparseShape]


class Model(NamedTuple):
    name: str
    heads: Sequence[int]
    """Whole, and on one of eight ranks."""
    fields: dict[str, Any]
    """What it changes in a tuned shape."""


_DENSE_MODELS = [
    Model("v3", (128, 16), {}),
    Model("k2", (64, 8), {}),
    Model("kimi-linear", (32, 4), {}),
    Model("k3", (96, 12), {}),
    Model("glm-4.7-flash", (20,), {}),
    Model("mistral-small-4", (32, 4), {"width": 320, "value_width": 256}),
    Model("minicpm3", (40,), {"width": 288, "value_width": 256}),
]
_DENSE_SIZES = {
    "single": ("v3-tp8-single", "v3-dp-single"),
    "small": ("v3-tp8-small", "v3-dp-small"),
    "ragged": ("v3-tp8-ragged", "glm-flash", "v3-tp8-mtp", "k2-dp"),
    "large": ("v3-tp8-large", "v3-dp-large", "v3-dp-mtp"),
}

_SPARSE_MODELS = [
    Model("v3.2", (128, 16), {"format": "deepseek_v32", "topk": 2048}),
    Model("glm-5", (64, 8), {"format": "plain", "topk": 2048}),
    Model("v4-flash", (64, 8), {"format": "deepseek_v4", "topk": 128 + 512, "window": 128, "rope_width": 0}),
    Model("v4-pro", (128, 16), {"format": "deepseek_v4", "topk": 128 + 1024, "window": 128, "rope_width": 0}),
    Model("glm-5.3-flash", (64, 8), {"format": "plain", "topk": 2051, "rope_width": 0}),
]
_SPARSE_SIZES = {"single": (1,), "small": (16,), "large": (64, 128)}


def _nearest(tuned: Sequence[AnyShape], rows: int, *, per_query: bool = False) -> AnyShape:
    """The shape with the nearest number of rows that read the same keys."""
    return min(tuned, key=lambda shape: abs(math.log(shape.heads * (1 if per_query else shape.queries) / rows)))


def dense_pair(model: Model, heads: int, queries: int, kind: str, size: str) -> tuple[Shape, Shape]:
    names = [f"fp8-{name}" if kind == "fp8" else name for name in _DENSE_SIZES[size]]
    tuned = _nearest([shape for shape in DENSE if shape.name in names], heads * queries)
    name = f"{model.name} h{heads} q{queries} {kind} {size}"
    dtype = torch.float16 if kind == "fp16" else torch.bfloat16
    return replace(tuned, name=name, heads=heads, queries=queries, peer_us=None, dtype=dtype, **model.fields), tuned


def sparse_pair(model: Model, heads: int, queries: int, size: str) -> tuple[SparseShape, SparseShape]:
    """Prefill has its own queries, and a cache of bfloat16."""
    fields = dict(model.fields)
    if size == "prefill":
        tuned = _nearest([shape for shape in SPARSE if shape.prefill], heads, per_query=True)
        name, fields["format"] = f"{model.name} h{heads} prefill", "plain"
    else:
        format = "deepseek_v4" if model.fields["format"] == "deepseek_v4" else "deepseek_v32"
        alike = [shape for shape in SPARSE if shape.format == format and shape.batch in _SPARSE_SIZES[size]]
        tuned = _nearest(alike, heads, per_query=True)
        name, fields["queries"] = f"{model.name} h{heads} q{queries} {size}", queries
    return replace(tuned, name=name, heads=heads, peer_us=None, **fields), tuned


def _gpu_pairs() -> Iterator[Pair]:
    """Every model meets every size, in 16 bits and in FP8. The numbers of queries and the 16-bit types take turns."""
    queries, halves = itertools.cycle((1, 2, 4)), itertools.cycle(("bf16", "bf16", "bf16", "bf16", "fp16"))
    for model in _DENSE_MODELS:
        for heads, size in itertools.product(model.heads, _DENSE_SIZES):
            for kind in (next(halves), "fp8"):
                yield dense_pair(model, heads, next(queries), kind, size)
    for model in _SPARSE_MODELS:
        for heads, size in itertools.product(model.heads, [*_SPARSE_SIZES, "prefill"]):
            yield sparse_pair(model, heads, next(queries), size)


def _cpu_pairs() -> Iterator[Pair]:
    """One request, whose keys are in bfloat16 and in FP8; or as many sparse queries as the tuned row's."""
    queries = itertools.cycle((1, 1, 2, 1, 4))
    for model in _DENSE_MODELS:
        for heads, format in itertools.product(model.heads, ("plain", "e4m3")):
            count = next(queries)
            tuned = _nearest(CPU_DENSE[:2], heads * count)
            name = f"{model.name} h{heads} q{count} {format}"
            yield replace(tuned, name=name, heads=heads, queries=count, format=format, **model.fields), tuned
    for model in _SPARSE_MODELS:
        for heads in model.heads:
            yield replace(CPU_SPARSE, name=f"{model.name} h{heads} sparse", heads=heads, **model.fields), CPU_SPARSE


def shapes(device: torch.device) -> Iterator[tuple[Row, Row]]:
    """Pairs of a real shape and its tuned neighbour."""
    for real, tuned in _gpu_pairs() if device.type == "cuda" else _cpu_pairs():
        yield real.row(device), tuned.row(device)
