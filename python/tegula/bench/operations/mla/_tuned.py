"""The rows that the kernels were tuned on."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from tegula.bench import Row
from tegula.bench.operations.mla._dense import Shape
from tegula.bench.operations.mla._sparse import SparseShape


def _ragged(batch: int, mean: int) -> list[int]:
    return [mean * (2 * (13 * j % batch) + 1) // batch for j in range(batch)]


DENSE = [
    Shape("v3-tp8-single", 16, 1, [4096], 15.5),
    Shape("v3-tp8-long", 16, 1, [131072], 72.3),
    Shape("v3-tp8-small", 16, 1, [8192] * 8, 37.5),
    Shape("v3-tp8-ragged", 16, 1, _ragged(32, 4096), 62.0),
    Shape("v3-tp8-short", 16, 1, [1024] * 128, 57.8),
    Shape("v3-tp8-large", 16, 1, [8192] * 128, 408.7),
    Shape("v3-tp8-mtp", 16, 2, _ragged(64, 8192), 220.8),
    Shape("v3-tp8-draft", 16, 4, [4641, 45118, 1730, 1696], 49.5),
    Shape("k2-tp8", 8, 1, _ragged(16, 32768), 211.8),
    Shape("k3-tp8-draft", 12, 7, [16384] * 16, 126.7),
    Shape("glm-flash", 20, 1, _ragged(32, 4096), 62.2),
    Shape("k2-dp", 64, 1, _ragged(64, 8192), 237.6),
    Shape("v3-dp-single", 128, 1, [4096], 18.9),
    Shape("v3-dp-small", 128, 1, _ragged(16, 4096), 49.2),
    Shape("v3-dp-large", 128, 1, [4096] * 128, 246.5),
    Shape("v3-dp-mtp", 128, 2, [8192] * 128, 843.1),
    Shape("v3-tp8-prefix", 16, 1, [16384 + 512] * 64, 219.3, prefix=16384),
]
# vLLM's fork of FlashMLA, for the same rows with e4m3 queries and cache.
_FP8_PEER_US = [
    13.8, 47.2, 27.2, 42.8, 39.0, 226.1, 133.1, 34.0, 122.6, 113.4, 43.3, 143.8, 16.3, 44.0, 250.2, 891.9, 219.1,
]  # fmt: skip
DENSE += [
    replace(shape, name=f"fp8-{shape.name}", peer_us=peer_us, format="e4m3", fp8_queries=True)
    for shape, peer_us in zip(DENSE, _FP8_PEER_US, strict=True)
]
DENSE += [
    Shape(f"format-{format}", 16, 1, [8192] * 128, 408.7, format=format, width=512 if format == "deepseek_v4" else 576)
    for format in ("e4m3", "e5m2", "deepseek_v32", "deepseek_v4", "int8", "int4")
]
_VARIED = Shape("", 16, 1, _ragged(64, 8192))
DENSE += [replace(_VARIED, name=f"page-{size}", page_size=size) for size in (64, 16, 1)]
DENSE += [
    replace(_VARIED, name=f"width-{width}", width=width, value_width=value_width)
    for width, value_width in [(512, 512), (320, 256), (288, 256)]
]

SPARSE = [
    SparseShape("sparse-v32-h8-b1", 8, 1, 1, 2048, "deepseek_v32", 18.6),
    SparseShape("sparse-v32-h64-b1", 64, 1, 1, 2048, "deepseek_v32", 18.6),
    SparseShape("sparse-v32-h8-b16", 8, 1, 16, 2048, "deepseek_v32", 33.0),
    SparseShape("sparse-v32-h64-b16", 64, 1, 16, 2048, "deepseek_v32", 33.0),
    SparseShape("sparse-v32-h8-b64", 8, 2, 64, 2048, "deepseek_v32", 119.4),
    SparseShape("sparse-v32-h64-b64", 64, 2, 64, 2048, "deepseek_v32", 119.4),
    SparseShape("sparse-v32-h8-b128", 8, 1, 128, 2048, "deepseek_v32", 119.7),
    SparseShape("sparse-v32-h128-b1", 128, 1, 1, 2048, "deepseek_v32", 18.5),
    SparseShape("sparse-v32-h128-b16", 128, 1, 16, 2048, "deepseek_v32", 41.4),
    SparseShape("sparse-v32-h128-b128", 128, 2, 128, 2048, "deepseek_v32", 366.2),
    SparseShape("sparse-v4-h8-b1", 8, 1, 1, 640, "deepseek_v4", 13.3),
    SparseShape("sparse-v4-h64-b1", 64, 1, 1, 640, "deepseek_v4", 13.3),
    SparseShape("sparse-v4-h8-b16", 8, 1, 16, 640, "deepseek_v4", 19.0),
    SparseShape("sparse-v4-h64-b16", 64, 1, 16, 640, "deepseek_v4", 19.0),
    SparseShape("sparse-v4-h8-b64", 8, 2, 64, 640, "deepseek_v4", 49.5),
    SparseShape("sparse-v4-h64-b64", 64, 2, 64, 640, "deepseek_v4", 49.5),
    SparseShape("sparse-v4-h8-b128", 8, 1, 128, 640, "deepseek_v4", 49.5),
    SparseShape("sparse-v4-h128-b1", 128, 1, 1, 640, "deepseek_v4", 12.0),
    SparseShape("sparse-v4-h128-b16", 128, 1, 16, 640, "deepseek_v4", 20.6),
    SparseShape("sparse-v4-h128-b128", 128, 2, 128, 640, "deepseek_v4", 122.8),
    SparseShape("sparse-prefill-h64", 64, 4096, 1, 2048, "plain", 1989.5, prefill=True),
    SparseShape("sparse-prefill-h128", 128, 4096, 1, 2048, "plain", 4284.1, prefill=True),
]

CPU_DENSE = [
    Shape("v3-tp8-single", 16, 1, [8192]),
    Shape("v3-dp-single", 128, 1, [8192]),
    Shape("v3-tp8-long", 16, 1, [65536]),
    *(Shape(f"format-{format}", 16, 1, [8192], format=format) for format in ("e4m3", "deepseek_v32", "int4")),
]
CPU_SPARSE = SparseShape("sparse-prefill-h64", 64, 16, 1, 2048, "plain", prefill=True)


def rows(device: torch.device) -> Iterable[Row]:
    shapes: Sequence[Shape | SparseShape] = [*DENSE, *SPARSE] if device.type == "cuda" else [*CPU_DENSE, CPU_SPARSE]
    return [shape.row(device) for shape in shapes]
