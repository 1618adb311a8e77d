"""A dense decode, and the same call to each peer."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tegula.bench import Call, Row, Work, import_peer
from tegula.bench._row import PYTORCH_PEERS
from tegula.bench.operations.mla._caches import random_cache, token_bytes
from tegula.compat import flash_mla
from tegula.mla import mla_decode, mla_schedule
from tegula.mla_cache import MlaCache


class Inputs(NamedTuple):
    q: Tensor
    cache: MlaCache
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
    format: str = "plain"
    fp8_queries: bool = False
    dtype: torch.dtype = torch.bfloat16

    def work(self) -> Work:
        rows = len(self.lengths) * self.queries * self.heads
        keys = sum(self.lengths) - self.prefix * (len(self.lengths) - 1)
        products = sum(self.lengths) * self.queries * self.heads * (self.width + self.value_width)
        size = 1 if self.fp8_queries else 2  # An FP8 product counts half.
        read = keys * token_bytes(self.format, self.width) + size * rows * self.width
        return Work(read=read, written=2 * rows * self.value_width, flops=size * products, dtype=self.dtype)

    def inputs(self, device: torch.device) -> Inputs:
        lengths = torch.tensor(self.lengths, dtype=torch.int32)
        shared = self.prefix // self.page_size
        own = -(-lengths // self.page_size) - shared
        pages = torch.randperm(shared + int(own.sum()), dtype=torch.int32)
        tails = torch.nn.utils.rnn.pad_sequence(list(pages[shared:].split(own.tolist())), batch_first=True)
        table = torch.cat([pages[:shared].expand(len(lengths), -1), tails], 1)
        q = torch.randn(len(lengths), self.queries, self.heads, self.width, dtype=self.dtype, device=device)
        cache = random_cache(len(pages), self.page_size, self.format, self.width, device, self.dtype)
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
        """For one request, on an unpaged copy of the cache, and without a mask."""
        q, keys = inputs.q[0].flatten(0, 1).to(dtype), inputs.cache.data[inputs.table].flatten(0, 3).to(dtype)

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
