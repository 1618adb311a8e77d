"""A sparse decode or prefill, and the same call to FlashMLA."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from tegula.bench import Call, Row, Work, import_peer
from tegula.bench.operations.mla._caches import random_cache, token_bytes
from tegula.compat import flash_mla
from tegula.mla import mla_decode
from tegula.mla_cache import MlaCache


@functools.lru_cache(maxsize=1)
def _shared_pool(slots: int, format: str, width: int, device: torch.device) -> MlaCache:
    return random_cache(slots // 64, 64, format, width, device)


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
    prefill: bool = False
    rope_width: int = 64
    """Beside the value's 512 columns. `deepseek_v4` has its RoPE part among those."""
    window: int = 0
    """Of the `topk`, those that come by a list of their own, with the rest in a second. Such a call has sinks too."""

    @property
    def width(self) -> int:
        return 512 + (0 if self.format == "deepseek_v4" else self.rope_width)

    @property
    def slots(self) -> int:
        return 1 << 15 if self.prefill else 1 << 21

    def work(self) -> Work:
        tokens = self.batch * self.queries
        keys, rows = min(tokens * self.topk, self.slots), tokens * self.heads
        read = keys * token_bytes(self.format, self.width) + 2 * rows * self.width + 4 * tokens * self.topk
        return Work(read=read, written=2 * rows * 512, flops=2 * rows * self.topk * (self.width + 512))

    def inputs(self, device: torch.device) -> dict[str, Any]:
        """Sets of inputs share a decode's pool, of which each reads little."""
        rows = (self.queries,) if self.prefill else (self.batch, self.queries)
        pool = _shared_pool.__wrapped__ if self.prefill else _shared_pool
        indices = torch.randint(self.slots, (*rows, self.topk), dtype=torch.int32, device=device)
        inputs = {
            "q": torch.randn(*rows, self.heads, self.width, dtype=torch.bfloat16, device=device),
            "cache": pool(self.slots, self.format, self.width, device),
            "indices": indices,
            "sinks": torch.randn(self.heads, device=device) if self.window else None,
            "max_scores": torch.empty(*rows, self.heads, device=device) if self.prefill else None,
        }
        if self.window and not self.prefill:
            first, second = (part.contiguous() for part in indices.tensor_split([self.window], -1))
            inputs |= {"indices": first, "extra_cache": inputs["cache"], "extra_indices": second}
        return inputs

    def flash_mla(self, module: Any, inputs: dict[str, Any]) -> Call:
        q, pool, indices, sinks = inputs["q"], inputs["cache"].data, inputs["indices"], inputs["sinks"]
        if module is not flash_mla:
            q = torch.nn.functional.pad(q, (0, 0, 0, -self.heads % 64))
            sinks = None if sinks is None else torch.nn.functional.pad(sinks, (0, -self.heads % 64))
        if self.prefill:
            arguments = (q, pool.flatten(0, 1), indices[:, None], self.width**-0.5)
            return functools.partial(module.flash_mla_sparse_fwd, *arguments, attn_sink=sinks)
        options = {"is_fp8_kvcache": True, "indices": indices, "attn_sink": sinks}
        if self.window:
            options |= {"extra_k_cache": pool, "extra_indices_in_kvcache": inputs["extra_indices"]}
        metadata = module.get_mla_metadata()
        call = functools.partial(module.flash_mla_with_kvcache, q, pool, None, None, 512, *metadata, **options)
        call()  # Fills the schedule in.
        return call

    def row(self, device: torch.device) -> Row:
        in_flash_mla = self.format == "plain" if self.prefill else "deepseek" in self.format
        module = import_peer("flash_mla") if in_flash_mla else None
        return Row(
            self.name,
            self.work(),
            lambda: self.inputs(device),
            lambda inputs: functools.partial(mla_decode, **inputs, value_width=512),
            {"flash_mla": functools.partial(self.flash_mla, module)} if module else {},
            self.peer_us,
            stand_in=functools.partial(self.flash_mla, flash_mla) if in_flash_mla else None,
        )
