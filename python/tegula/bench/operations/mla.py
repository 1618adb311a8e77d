"""MLA decode at the shapes of real models, over pages in random order."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tegula.bench import Call, Dice, Row, Work, import_peer
from tegula.bench._row import PYTORCH_PEERS
from tegula.compat import flash_mla
from tegula.mla import merge_attention, mla_decode, mla_schedule
from tegula.mla_cache import MlaCache


class Inputs(NamedTuple):
    q: Tensor
    cache: MlaCache
    lengths: Tensor
    table: Tensor


def _random_cache(pages: int, page_size: int, format: str, width: int, device: torch.device) -> MlaCache:
    """Normal values. A large pool repeats its first pages, which is quicker to make and no quicker to read."""
    scale = 1.0 if format in ("e4m3", "e5m2") else None
    cache = MlaCache.zeros(pages, page_size, format, width=width, scale=scale, device=device)
    first = min(pages, max(32768 // page_size, 1))
    values = torch.randn(first * page_size, width, dtype=torch.bfloat16, device=device)
    cache.write(values, None, torch.arange(len(values), device=device))
    raw = cache.data.view(torch.uint8)
    while first < pages:
        raw[first : 2 * first] = raw[: min(first, pages - first)]
        first *= 2
    return cache


def _token_bytes(format: str, width: int) -> int:
    return MlaCache.zeros(1, 1, format, width=width, device="meta").data.nbytes


@dataclass(frozen=True)
class Shape:
    name: str
    heads: int
    queries: int
    lengths: Sequence[int]
    peer_us: float | None = None
    """The best of FlashMLA, FlashAttention 3 and FlashInfer, as recorded on an H100."""
    prefix: int = 0
    """Leading tokens whose pages all requests share."""
    page_size: int = 64
    width: int = 576
    value_width: int = 512
    format: str = "plain"
    fp8_queries: bool = False

    def work(self) -> Work:
        rows = len(self.lengths) * self.queries * self.heads
        keys = sum(self.lengths) - self.prefix * (len(self.lengths) - 1)
        products = sum(self.lengths) * self.queries * self.heads * (self.width + self.value_width)
        size = 1 if self.fp8_queries else 2  # An FP8 product counts half.
        read = keys * _token_bytes(self.format, self.width) + size * rows * self.width
        return Work(read=read, written=2 * rows * self.value_width, flops=size * products)

    def inputs(self, device: torch.device) -> Inputs:
        lengths = torch.tensor(self.lengths, dtype=torch.int32)
        shared = self.prefix // self.page_size
        own = -(-lengths // self.page_size) - shared
        pages = torch.randperm(shared + int(own.sum()), dtype=torch.int32)
        tails = torch.nn.utils.rnn.pad_sequence(list(pages[shared:].split(own.tolist())), batch_first=True)
        table = torch.cat([pages[:shared].expand(len(lengths), -1), tails], 1)
        q = torch.randn(len(lengths), self.queries, self.heads, self.width, dtype=torch.bfloat16, device=device)
        cache = _random_cache(len(pages), self.page_size, self.format, self.width, device)
        return Inputs(q.to(torch.float8_e4m3fn) if self.fp8_queries else q, cache, lengths.to(device), table.to(device))

    def ours(self, inputs: Inputs) -> Call:
        schedule = mla_schedule(inputs.lengths, inputs.table, self.page_size)
        q_scale = inputs.cache.scale if self.fp8_queries else None
        return functools.partial(
            mla_decode, *inputs, value_width=self.value_width, causal=True, schedule=schedule, q_scale=q_scale
        )

    def flash_mla(self, module: Any, inputs: Inputs) -> Call:
        q, cache, lengths, table = inputs
        metadata = module.get_mla_metadata(lengths, self.queries * self.heads, 1)
        call = functools.partial(
            module.flash_mla_with_kvcache, q, cache.data, table, lengths, self.value_width, *metadata, causal=True
        )
        call()  # Fills the schedule in.
        return call

    def flashinfer(self, module: Any, inputs: Inputs) -> Call:
        q, cache, lengths, table = inputs
        counts = -(-lengths // self.page_size)
        wrapper = module.mla.BatchMLAPagedAttentionWrapper(q.new_empty(128 << 20, dtype=torch.uint8))
        widths = [self.value_width, self.width - self.value_width]
        wrapper.plan(
            torch.arange(len(lengths) + 1, dtype=torch.int32, device=q.device) * self.queries,
            torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0)),
            table[torch.arange(table.shape[1], device=q.device) < counts[:, None]],
            lengths, self.heads, *widths, self.page_size, True, self.width**-0.5, q.dtype, q.dtype,
        )  # fmt: skip
        parts = (*q.flatten(0, 1).split(widths, -1), *cache.data.squeeze(2).split(widths, -1))
        return functools.partial(wrapper.run, *parts, return_lse=True)

    def pytorch(self, dtype: torch.dtype, inputs: Inputs) -> Call:
        """For one request with one query, on an unpaged copy of the cache."""
        q, keys = inputs.q[0, 0].to(dtype), inputs.cache.data[inputs.table].flatten(0, 3).to(dtype)

        def call() -> Tensor:
            weights: Tensor = (q @ keys.T * self.width**-0.5).softmax(-1)
            return weights @ keys[:, : self.value_width]

        return call

    def row(self, device: torch.device) -> Row:
        plain = self.format == "plain"
        peers: dict[str, Any] = {}
        if device.type == "cpu" and plain:
            peers = {title: functools.partial(self.pytorch, dtype) for title, dtype in PYTORCH_PEERS.items()}
        for name in ("flash_mla", "flashinfer") if device.type == "cuda" and plain else ():
            if module := import_peer(name):
                peers[name] = functools.partial(getattr(self, name), module)
        stand_in = functools.partial(self.flash_mla, flash_mla) if plain else None
        return Row(
            self.name, self.work(), lambda: self.inputs(device), self.ours, peers, self.peer_us, stand_in=stand_in
        )


@functools.lru_cache(maxsize=1)
def _shared_pool(slots: int, format: str, width: int, device: torch.device) -> MlaCache:
    return _random_cache(slots // 64, 64, format, width, device)


@dataclass(frozen=True)
class SparseShape:
    """Each query takes `topk` slots at random."""

    name: str
    heads: int
    queries: int
    batch: int
    topk: int
    format: str
    peer_us: float | None = None
    """FlashMLA, as recorded on an H100. It takes 64 or 128 heads, so 8 cost it as much as 64."""

    @property
    def prefill(self) -> bool:
        return self.format == "plain"

    @property
    def width(self) -> int:
        return 512 if self.format == "deepseek_v4" else 576

    @property
    def slots(self) -> int:
        return 1 << 15 if self.prefill else 1 << 21

    def work(self) -> Work:
        tokens = self.batch * self.queries
        keys, rows = min(tokens * self.topk, self.slots), tokens * self.heads
        read = keys * _token_bytes(self.format, self.width) + 2 * rows * self.width + 4 * tokens * self.topk
        return Work(read=read, written=2 * rows * 512, flops=2 * rows * self.topk * (self.width + 512))

    def inputs(self, device: torch.device) -> dict[str, Any]:
        """Sets of inputs share a decode's pool, of which each reads little."""
        rows = (self.queries,) if self.prefill else (self.batch, self.queries)
        pool = _shared_pool.__wrapped__ if self.prefill else _shared_pool
        return {
            "q": torch.randn(*rows, self.heads, self.width, dtype=torch.bfloat16, device=device),
            "cache": pool(self.slots, self.format, self.width, device),
            "indices": torch.randint(self.slots, (*rows, self.topk), dtype=torch.int32, device=device),
            "max_scores": torch.empty(*rows, self.heads, device=device) if self.prefill else None,
        }

    def flash_mla(self, module: Any, inputs: dict[str, Any]) -> Call:
        q, pool, indices = inputs["q"], inputs["cache"].data, inputs["indices"]
        if self.prefill:
            return functools.partial(module.flash_mla_sparse_fwd, q, pool.flatten(0, 1), indices[:, None], 576**-0.5)
        if module is not flash_mla:
            q = torch.nn.functional.pad(q, (0, 0, 0, -self.heads % 64))
        arguments = (q, pool, None, None, 512, *module.get_mla_metadata())
        call = functools.partial(module.flash_mla_with_kvcache, *arguments, is_fp8_kvcache=True, indices=indices)
        call()  # Fills the schedule in.
        return call

    def row(self, device: torch.device) -> Row:
        module = import_peer("flash_mla")
        return Row(
            self.name,
            self.work(),
            lambda: self.inputs(device),
            lambda inputs: functools.partial(mla_decode, **inputs, value_width=512),
            {"flash_mla": functools.partial(self.flash_mla, module)} if module else {},
            self.peer_us,
            stand_in=functools.partial(self.flash_mla, flash_mla)
            if self.prefill or "deepseek" in self.format
            else None,
        )


def _ragged(batch: int, mean: int) -> list[int]:
    return [mean * (2 * (13 * j % batch) + 1) // batch for j in range(batch)]


_GPU = [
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
_GPU += [
    replace(shape, name=f"fp8-{shape.name}", peer_us=peer_us, format="e4m3", fp8_queries=True)
    for shape, peer_us in zip(_GPU, _FP8_PEER_US, strict=True)
]
_GPU += [
    Shape(f"format-{format}", 16, 1, [8192] * 128, 408.7, format=format, width=512 if format == "deepseek_v4" else 576)
    for format in ("e4m3", "e5m2", "deepseek_v32", "deepseek_v4", "int8", "int4")
]
_VARIED = Shape("", 16, 1, _ragged(64, 8192))
_GPU += [replace(_VARIED, name=f"page-{size}", page_size=size) for size in (64, 16, 1)]
_GPU += [
    replace(_VARIED, name=f"width-{width}", width=width, value_width=value_width)
    for width, value_width in [(512, 512), (320, 256), (288, 256)]
]

_SPARSE = [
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
    SparseShape("sparse-prefill-h64", 64, 4096, 1, 2048, "plain", 1989.5),
    SparseShape("sparse-prefill-h128", 128, 4096, 1, 2048, "plain", 4284.1),
]

_CPU: list[Shape | SparseShape] = [
    Shape("v3-tp8-single", 16, 1, [8192]),
    Shape("v3-dp-single", 128, 1, [8192]),
    Shape("v3-tp8-long", 16, 1, [65536]),
    *(Shape(f"format-{format}", 16, 1, [8192], format=format) for format in ("e4m3", "deepseek_v32", "int4")),
    SparseShape("sparse-prefill-h64", 64, 16, 1, 2048, "plain"),
]


def rows(device: torch.device) -> Iterable[Row]:
    shapes: Sequence[Shape | SparseShape] = [*_GPU, *_SPARSE] if device.type == "cuda" else _CPU
    return [shape.row(device) for shape in shapes]


def _transfer_row(device: torch.device, format: str, tokens: int, writes: bool) -> Row:
    width = 512 if format == "deepseek_v4" else 576

    def inputs() -> tuple[MlaCache, Tensor, Tensor]:
        cache = _random_cache(tokens // 32 + 1, 64, format, width, device)
        values = torch.randn(tokens, width, dtype=torch.bfloat16, device=device)
        return cache, values, torch.randperm(64 * len(cache.data), device=device)[:tokens]

    def prepare(made: tuple[MlaCache, Tensor, Tensor]) -> Call:
        cache, values, slots = made
        return functools.partial(cache.write, values, None, slots) if writes else functools.partial(cache.gather, slots)

    sizes = (2 * tokens * width, tokens * _token_bytes(format, width))
    name = f"{'write' if writes else 'gather'} {format} {tokens}"
    return Row(name, Work(*sizes) if writes else Work(sizes[1], sizes[0]), inputs, prepare)


def _merge_row(device: torch.device, parts: int, tokens: int, heads: int) -> Row:
    def inputs() -> tuple[Tensor, Tensor]:
        lses = torch.randn(parts, tokens, heads, device=device)
        return torch.randn(*lses.shape, 512, dtype=torch.bfloat16, device=device), lses

    size = tokens * heads * (2 * 512 + 4)
    name = f"merge {parts} of {tokens}x{heads}"
    return Row(name, Work(parts * size, size), inputs, lambda made: functools.partial(merge_attention, *made))


def draw(device: torch.device, dice: Dice, most_bytes: int) -> Row:
    heads, queries = dice.choice([8, 12, 16, 20, 32, 40, 64, 96, 128]), dice.choice([1, 1, 1, 2, 3, 4, 8])
    format = dice.choice(["plain"] * 4 + ["e4m3", "e5m2", "deepseek_v32", "deepseek_v4", "int8", "int4"])
    kind = dice.choice(["decode"] * 9 + ["write", "gather", "merge"])
    if kind == "merge":
        return _merge_row(device, dice.size(8, 2), dice.size(most_bytes // (heads << 14)), heads)
    if kind != "decode":
        return _transfer_row(device, format, dice.size(most_bytes >> 14), writes=kind == "write")
    most_keys = most_bytes // (1152 * -(-heads * queries // 64))
    batch = dice.size(min(1024, most_keys // 2048))
    if format != "plain" and dice.random() < 0.4:
        topk = dice.size(2048, 128)
        name = f"{format} h{heads} q{queries} {batch}xtop{topk}"
        return SparseShape(name, heads, queries, batch, topk, format).row(device)

    length, page_size = dice.size(most_keys // batch, 64), dice.choice([1, 16, 32, 64, 64, 128, 256])
    widths = [(576, 512)] * 3 + [(512, 512), (320, 256), (288, 256)] * (format == "plain")
    width, value_width = (512, 512) if format == "deepseek_v4" else dice.choice(widths)
    lengths = [dice.randint(1, 2 * length) for _ in range(batch)]
    fp8_queries = format == "e4m3" and dice.random() < 0.5
    name = f"{'fp8' if fp8_queries else format} w{width} h{heads} q{queries} {batch}x~{length} page{page_size}"
    return Shape(name, heads, queries, lengths, None, 0, page_size, width, value_width, format, fp8_queries).row(device)
