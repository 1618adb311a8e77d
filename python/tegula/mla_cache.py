"""A paged MLA cache that carries its format."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tegula import _library
from tegula._library import native_for
from tegula._operator import operator

_CODE_TYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_PAGE_ALIGNMENT = 16


class _Layout(NamedTuple):
    """Zeros for a format that takes any width."""

    width: int
    value_width: int
    token_bytes: int


_LAYOUTS = {str(name): _Layout(*facts) for name, *facts in _library.native.mla_formats()}


def _layout(format: str) -> _Layout:
    if format not in _LAYOUTS:
        raise ValueError(f"MlaCache: format must be one of {', '.join(_LAYOUTS)}, found {format!r}")
    return _LAYOUTS[format]


@dataclass(frozen=True, eq=False, slots=True)
class MlaCache:
    """A pool of pages, and what its bytes mean. It can wrap memory that an engine already has."""

    data: Tensor
    """[pages, page_size, kv_heads, width]. In a quantized format, the last axis is a token's bytes."""
    format: str = "plain"
    """One of plain, e4m3, e5m2, deepseek_v32, deepseek_v4, int8 and int4."""
    scale: Tensor | None = None
    """One float32 on the cache's device, for e4m3 and e5m2: value = code * scale."""

    @classmethod
    def zeros(
        cls,
        pages: int,
        page_size: int,
        format: str = "plain",
        *,
        kv_heads: int = 1,
        width: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        scale: Tensor | float | None = None,
        device: torch.device | str | None = None,
    ) -> "MlaCache":
        """Allocate a cache of zeros. `width` is 576 unless the format has its own, and `dtype` is a plain cache's."""
        layout = _layout(format)
        if not layout.width:
            dtype = _CODE_TYPES.get(format, dtype)
            data = torch.zeros(pages, page_size, kv_heads, 576 if width is None else width, dtype=dtype, device=device)
        elif width not in (None, layout.width):
            raise ValueError(f"MlaCache: width must be {layout.width} for the format {format}, found {width}")
        else:
            size = page_size * kv_heads * layout.token_bytes
            padded = torch.zeros(pages, size + -size % _PAGE_ALIGNMENT, dtype=torch.uint8, device=device)
            data = padded[:, :size].view(pages, page_size, kv_heads, layout.token_bytes)
        if scale is not None and not isinstance(scale, Tensor):
            scale = torch.tensor([scale], dtype=torch.float32, device=device)
        return cls(data, format, scale)

    @property
    def width(self) -> int:
        """The columns of a token."""
        return _layout(self.format).width or self.data.shape[-1]

    @property
    def value_width(self) -> int | None:
        """The columns of a value, if the format fixes them."""
        return _layout(self.format).value_width or None

    def write(
        self,
        latent: Tensor,
        rope: Tensor | None,
        slots: Tensor,
        *,
        cache_rope: Tensor | None = None,
        kernel: str | None = None,
    ) -> None:
        """Quantize tokens into their slots.

        Args:
            latent: [tokens, kv_heads, columns], or [tokens, columns] for one KV head: bfloat16, float16 or float32.
            rope: The rest of each row's columns, or None if `latent` has them all.
            slots: [tokens] int32 or int64, each page * page_size + token. A negative one is skipped.
            cache_rope: The pool of the RoPE part, if this cache holds only the latent part.
            kernel: Forces one of `tegula.kernels()`.
        """
        _mla_write(self.data, slots, latent, rope, self.format, self.scale, cache_rope, kernel)

    def gather(
        self,
        slots: Tensor,
        *,
        dtype: torch.dtype = torch.bfloat16,
        out: Tensor | None = None,
        out_rope: Tensor | None = None,
        cache_rope: Tensor | None = None,
        kernel: str | None = None,
    ) -> Tensor:
        """Dequantize slots, and return [tokens, kv_heads, width]. A slot outside the pool gives zeros.

        `out` and `out_rope` are the caller's own memory, shaped like `latent` and `rope` of `write`.
        """
        return _mla_gather(self.data, slots, self.format, self.scale, dtype, cache_rope, out, out_rope, kernel)


@operator(writes=["cache", "cache_rope"])
def _mla_write(
    cache: Tensor,
    slots: Tensor,
    latent: Tensor,
    rope: Tensor | None,
    format: str,
    cache_scale: Tensor | None,
    cache_rope: Tensor | None,
    kernel: str | None,
) -> None:
    native_for(cache).mla_transfer(cache, slots, latent, rope, format, cache_scale, cache_rope, False, kernel)


@operator(outputs=["out"], writes=["out_rope"])
def _mla_gather(
    cache: Tensor,
    slots: Tensor,
    format: str,
    cache_scale: Tensor | None,
    dtype: torch.dtype,
    cache_rope: Tensor | None = None,
    out: Tensor | None = None,
    out_rope: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    if not isinstance(slots, Tensor):
        raise ValueError(f"mla_gather: slots must be a tensor, found {type(slots).__name__}")
    if out is None:
        columns = MlaCache(cache, format).width + (0 if cache_rope is None else cache_rope.shape[-1])
        columns -= 0 if out_rope is None else out_rope.shape[-1]
        out = cache.new_empty((slots.numel(), *cache.shape[2:3], columns), dtype=dtype)
    native_for(cache).mla_transfer(cache, slots, out, out_rope, format, cache_scale, cache_rope, True, kernel)
    return out
