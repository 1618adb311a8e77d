"""Writing tokens to a cache and gathering them, against the formats' definitions and against stored bytes."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from mla_cases import FORMATS, QUANTIZED, SCALED, widths_of

from tegula import MlaCache
from tegula.reference.mla_cache import dequantize, quantize


def new_cache(backend, pages, page_size, format, **options):
    scale = 0.3 if format in ("e4m3", "e5m2") else None
    return MlaCache.zeros(pages, page_size, format, scale=scale, device=backend.device, **options)


def bytes_of(cache):
    return cache.data.view(torch.uint8)


def all_rows(cache):
    slots = torch.arange(cache.data.shape[:2].numel(), device=cache.data.device)
    return dequantize(cache, slots // cache.data.shape[1], slots % cache.data.shape[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("format", FORMATS)
def test_written_bytes_and_gathered_values(backend, format, dtype):
    kv_heads = 1 if format == "deepseek_v4" else 2
    cache = new_cache(backend, 5, 7, format, kv_heads=kv_heads)
    sizes = torch.exp2(torch.randint(-12, 10, (35, kv_heads, cache.width // 32, 1)))
    values = (torch.randn(*sizes.shape[:3], 32) * sizes).flatten(-2).to(backend.device, dtype)
    values[4] = 0
    slots = torch.randperm(35, device=backend.device)
    cache.write(values[slots][..., :-64], values[slots][..., -64:], slots)
    expected = quantize((values.bfloat16() if format == "plain" else values).unflatten(0, (5, 7)), format, cache.scale)
    assert torch.equal(bytes_of(cache), bytes_of(expected))
    assert torch.equal(cache.gather(slots.int(), dtype=dtype), all_rows(expected)[slots].float().to(dtype))


@pytest.mark.parametrize("format", QUANTIZED)
def test_stored_bytes_keep_their_meaning(backend, format):
    """Users keep these bytes, so the stored page may never change."""
    stored = json.loads(Path(__file__).with_name("mla_cache_pages.json").read_text())[format]
    cache = new_cache(backend, 1, 2, format)
    columns = torch.arange(2 * cache.width)
    values = ((columns * 37 % 101 - 50) * (1 + columns // 32 % 5) / 64).view(2, 1, -1).to(backend.device)
    slots = torch.arange(2, device=backend.device)
    cache.write(values, None, slots)
    assert bytes(bytes_of(cache).flatten().tolist()).hex() == "".join(stored["bytes"])
    assert cache.gather(slots, dtype=torch.float32).flatten()[::61].tolist() == stored["every_61st_value"]


@pytest.mark.parametrize("format", FORMATS)
def test_negative_slots_are_skipped_and_gather_zeros(backend, format):
    cache = new_cache(backend, 2, 3, format)
    slots = torch.tensor([-1, 4, -(2**40)], device=backend.device)
    cache.write(torch.ones(3, cache.width, device=backend.device), None, slots)
    assert all_rows(cache).ne(0).any(-1).flatten().tolist() == [False, False, False, False, True, False]
    found = cache.gather(torch.tensor([-1, 4, 6, 2**32 + 4], device=backend.device))
    assert found.ne(0).any(-1).flatten().tolist() == [False, True, False, False]


def test_a_slot_past_the_pool(backend):
    whole = new_cache(backend, 3, 2, "int8")
    cache = replace(whole, data=whole.data[:2])
    arguments = torch.ones(2, 576, device=backend.device), None, torch.tensor([0, 4], device=backend.device)
    if backend.name == "cpu":
        with pytest.raises(ValueError, match=r"slots\[1\] must be below the cache's 4 slots, found 4"):
            cache.write(*arguments)
    else:
        cache.write(*arguments)
    assert whole.data.flatten(1).any(1).tolist() == [backend.name != "cpu", False, False]


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_zeros_and_nothing_infinite_becomes_finite(backend, format):
    cache = new_cache(backend, 1, 6, format)
    bytes_of(cache).fill_(0x55)
    values = torch.randn(6, cache.width, dtype=torch.bfloat16, device=backend.device)
    values[1, 5], values[2, 300], values[3, 447], values[4, -1] = math.nan, math.inf, -math.inf, math.inf
    slots = torch.arange(6, device=backend.device)
    cache.write(torch.zeros_like(values), None, slots)
    assert not bytes_of(cache).any()
    cache.write(values, None, slots)
    found = cache.gather(slots)[:, 0]
    assert not found[~values.isfinite()].isfinite().any()
    assert found[[0, 5]].isfinite().all()


@pytest.mark.parametrize("format", ["plain", "e4m3"])
@pytest.mark.parametrize(("latent", "rope"), [(256, 32), (21, 6)])
def test_separate_pools_of_any_width(backend, format, latent, rope):
    pools = [new_cache(backend, 3, 2, format, width=width, dtype=torch.float16) for width in (latent, rope)]
    values = torch.randn(6, 1, latent + rope, dtype=torch.float16, device=backend.device)
    slots = torch.arange(6, device=backend.device)
    pools[0].write(values, None, slots, cache_rope=pools[1].data)
    expected = quantize(values.unflatten(0, (3, 2)), format, pools[0].scale)
    assert torch.equal(torch.cat([bytes_of(pool) for pool in pools], -1), bytes_of(expected))
    out_rope = values.new_empty(6, 1, rope)
    out = pools[0].gather(slots, dtype=torch.float16, out_rope=out_rope, cache_rope=pools[1].data)
    assert torch.equal(torch.cat([out, out_rope], -1), all_rows(expected).float().half())


@pytest.mark.parametrize("format", SCALED)
def test_unaligned_values(backend, format):
    cache = new_cache(backend, 2, 2, format)
    values = torch.randn(4, 1, widths_of(format)[0] + 1, dtype=torch.bfloat16, device=backend.device)[..., 1:]
    cache.write(values, None, torch.arange(4, device=backend.device))
    assert torch.equal(cache.data, quantize(values.unflatten(0, (2, 2)), format).data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c, x, s: c.write(x[:, :512], None, s), "latent must have the cache's 576 columns, found 512"),
        (lambda c, x, s: c.write(x, x[:, :64], s), "latent and rope must have the cache's 576 columns, found 640"),
        (lambda c, x, s: c.write(x[:, :512], x[:, :64].half(), s), "rope must have dtype float32"),
        (lambda c, x, s: c.write(x, None, s[:1]), r"latent must have shape \[tokens=1"),
        (lambda c, x, s: c.write(x, None, s.float()), "slots must have dtype int32 or int64"),
        (lambda c, x, s: replace(c, format="int8").write(x, None, s), "656 bytes a token for the format int8"),
        (lambda c, x, s: c.gather(s, out=x[:1].expand(2, -1)), "must not share memory"),
        (lambda c, x, s: MlaCache.zeros(1, 1, "int4", width=512), "width must be 576 for the format int4"),
    ],
)
def test_bad_arguments_are_named(call, message):
    cache = MlaCache.zeros(1, 2, "int4")
    with pytest.raises(ValueError, match=message):
        call(cache, torch.ones(2, 576), torch.arange(2))
    assert not cache.data.any()
