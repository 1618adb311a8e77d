"""MLA decode at the shapes of real models, over pages in random order."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tegula.bench import Call, Row, Work, import_peer
from tegula.mla import mla_decode, mla_schedule


class Inputs(NamedTuple):
    q: Tensor
    cache: Tensor
    lengths: Tensor
    table: Tensor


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

    def work(self) -> Work:
        rows = len(self.lengths) * self.queries * self.heads
        keys = sum(self.lengths) - self.prefix * (len(self.lengths) - 1)
        products = sum(self.lengths) * self.queries * self.heads * (self.width + self.value_width)
        return Work(read=2 * (keys + rows) * self.width, written=2 * rows * self.value_width, flops=2 * products)

    def inputs(self, device: torch.device) -> Inputs:
        lengths = torch.tensor(self.lengths, dtype=torch.int32)
        shared = self.prefix // self.page_size
        own = -(-lengths // self.page_size) - shared
        pages = torch.randperm(shared + int(own.sum()), dtype=torch.int32)
        tails = torch.nn.utils.rnn.pad_sequence(list(pages[shared:].split(own.tolist())), batch_first=True)
        table = torch.cat([pages[:shared].expand(len(lengths), -1), tails], 1)
        random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        q = random(len(lengths), self.queries, self.heads, self.width)
        return Inputs(q, random(len(pages), self.page_size, 1, self.width), lengths.to(device), table.to(device))

    def ours(self, inputs: Inputs) -> Call:
        schedule = mla_schedule(inputs.lengths, inputs.table, self.page_size)
        return functools.partial(mla_decode, *inputs, value_width=self.value_width, causal=True, schedule=schedule)

    def flash_mla(self, module: Any, inputs: Inputs) -> Call:
        q, cache, lengths, table = inputs
        metadata = module.get_mla_metadata(lengths, self.queries * self.heads, 1)
        call = functools.partial(
            module.flash_mla_with_kvcache, q, cache, table, lengths, self.value_width, *metadata, causal=True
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
            lengths, self.heads, *widths, self.page_size, True, self.width**-0.5, q.dtype, cache.dtype,
        )  # fmt: skip
        parts = (*q.flatten(0, 1).split(widths, -1), *cache.squeeze(2).split(widths, -1))
        return functools.partial(wrapper.run, *parts, return_lse=True)

    def pytorch(self, inputs: Inputs) -> Call:
        """For one request with one query, on an unpaged copy of the cache."""
        q, keys = inputs.q[0, 0], inputs.cache[inputs.table].flatten(0, 3)

        def call() -> Tensor:
            weights: Tensor = (q @ keys.T * self.width**-0.5).softmax(-1)
            return weights @ keys[:, : self.value_width]

        return call

    def row(self, device: torch.device) -> Row:
        peers: dict[str, Any] = {"PyTorch": self.pytorch} if device.type == "cpu" else {}
        for name in ("flash_mla", "flashinfer") if device.type == "cuda" else ():
            if module := import_peer(name):
                peers[name] = functools.partial(getattr(self, name), module)
        return Row(self.name, self.work(), lambda: self.inputs(device), self.ours, peers, self.peer_us)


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
_VARIED = Shape("", 16, 1, _ragged(64, 8192))
_GPU += [replace(_VARIED, name=f"page-{size}", page_size=size) for size in (64, 16, 1)]
_GPU += [
    replace(_VARIED, name=f"width-{width}", width=width, value_width=value_width)
    for width, value_width in [(512, 512), (320, 256), (288, 256)]
]

_CPU = [
    Shape("v3-tp8-single", 16, 1, [8192]),
    Shape("v3-dp-single", 128, 1, [8192]),
    Shape("v3-tp8-long", 16, 1, [65536]),
]


def rows(device: torch.device) -> Iterable[Row]:
    return [shape.row(device) for shape in (_GPU if device.type == "cuda" else _CPU)]
