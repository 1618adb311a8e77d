"""A small call of every operation, for any number of tokens."""

import torch

import tegula


def _normal(*shape, dtype=torch.bfloat16, trains=False):
    return torch.randn(shape, dtype=dtype, requires_grad=trains)


def permute(n):
    return tegula.permute, {"x": _normal(n, 3, 8, trains=True), "dims": (2, 0, 1), "dtype": torch.float32}


def transpose(n):
    return tegula.transpose, {"x": _normal(n, 8, trains=True), "out": torch.zeros(8, n)}


def convert(n):
    return tegula.convert, {"x": _normal(n, 8), "out": torch.zeros(8, n).T}


def quantize(n):
    return tegula.quantize, {"x": _normal(n, 64), "format": "int4", "block": "row"}


def quantize_with_scales(n):
    return tegula.quantize, {"x": _normal(n, 64), "format": torch.int8, "block": (1, 32), "scales": torch.rand(n, 2)}


def dequantize(n):
    return tegula.dequantize, {"codes": torch.randint(99, (n, 256)).char(), "scales": torch.rand(n, 2)}


def rms_norm(n):
    tensors = {"x": _normal(2, n, 32, trains=True), "z": _normal(2, n, 32, trains=True)}
    return tegula.rms_norm, {**tensors, "weight": _normal(32, trains=True), "group_size": 16, "eps": 1e-3}


def causal_conv(n):
    tensors = {"x": _normal(2, n, 16, trains=True), "weight": _normal(16, 4, trains=True)}
    states = {"initial_states": _normal(2, 16, 3, trains=True), "final_states": _normal(2, 16, 3)}
    return tegula.causal_conv, tensors | states


def causal_conv_step(n):
    tensors = {"state": _normal(20, 16, 3), "x": _normal(n, 16), "weight": _normal(16, 4)}
    return tegula.causal_conv_step, {**tensors, "slots": torch.randperm(20)[:n].int()}


def _recurrence(*tokens, trains=False):
    shapes = {"x": (*tokens, 2, 8), "dt": (*tokens, 2), "B": (*tokens, 1, 16), "C": (*tokens, 1, 16), "D": (2,)}
    tensors = {name: _normal(*shape, trains=trains) for name, shape in shapes.items()}
    return {**tensors, "A": (-torch.rand(2)).requires_grad_(trains), "dt_softplus": True}


def ssd_scan(n):
    states = {"initial_states": _normal(3, 2, 8, 16), "final_states": torch.zeros(3, 2, 8, 16)}
    return tegula.ssd_scan, _recurrence(3, n) | states


def ssd_scan_without_states(n):
    return tegula.ssd_scan, _recurrence(3, n, trains=True)


def ssd_scan_into_a_pool(n):
    pool = {"final_states": torch.zeros(4, 2, 8, 16), "final_slots": torch.tensor([3, 1]).int()}
    packing = {"cu_seqlens": torch.tensor([0, 2, n]).int(), "out": _normal(n, 2, 8), "dt_limit": (0.1, 0.9)}
    return tegula.ssd_scan, _recurrence(n) | pool | packing


def ssd_step(n):
    return tegula.ssd_step, {"state": torch.randn(n, 2, 8, 16), **_recurrence(n)}


def _mixer(*tokens, trains=False):
    shapes = {"zxbcdt": (*tokens, 66), "conv_weight": (48, 4), "conv_bias": (48,), "dt_bias": (2,), "D": (2,)}
    tensors = {name: _normal(*shape, trains=trains) for name, shape in (shapes | {"norm_weight": (16,)}).items()}
    return {**tensors, "A": (-torch.rand(2)).requires_grad_(trains)}


def mamba2_mixer(n):
    states = {"initial_conv_states": _normal(2, 48, 3), "final_states": torch.zeros(2, 2, 8, 16)}
    return tegula.mixer.mixer_and_scan, _mixer(2, n, trains=True) | states


def mamba2_mixer_step(n):
    return tegula.mamba2_mixer_step, {"conv_state": _normal(n, 48, 3), "state": torch.randn(n, 2, 8, 16), **_mixer(n)}


def mla_decode(n):
    pages = {"lengths": torch.full((n,), 5).int(), "page_table": torch.arange(2).int().repeat(n, 1)}
    return tegula.mla_decode, {"q": _normal(n, 2, 4, 24), "cache": _normal(2, 4, 1, 24), **pages, "value_width": 16}


def mla_decode_sparse(n):
    lists = {"indices": torch.randint(8, (n, 5)).int(), "max_scores": torch.zeros(n, 4)}
    return tegula.mla_decode, {"q": _normal(n, 4, 24), "cache": _normal(2, 4, 1, 24), **lists, "value_width": 16}


def mla_schedule(n):
    pages = {"lengths": torch.full((n,), 5).int(), "page_table": torch.zeros(n, 2).int()}
    return tegula.mla_schedule, {**pages, "page_size": 4}


def merge_attention(n):
    return tegula.merge_attention, {"outs": _normal(2, n, 4, 8), "lses": torch.randn(2, n, 4)}


def _write_and_attend(data, latent, slots, q):
    cache = tegula.MlaCache(data, "int4")
    cache.write(latent, None, slots)
    return cache.gather(slots), *tegula.mla_decode(q, cache, indices=slots[None])


def mla_cache(n):
    tokens = {"latent": _normal(n, 576), "slots": torch.randperm(20)[:n].int()}
    return _write_and_attend, {"data": tegula.MlaCache.zeros(5, 4, "int4").data, **tokens, "q": _normal(1, 2, 576)}


CASES = [
    mla_decode, mla_decode_sparse, mla_schedule, merge_attention, mla_cache,
    mamba2_mixer, mamba2_mixer_step,
    ssd_scan, ssd_scan_without_states, ssd_scan_into_a_pool, ssd_step,
    permute, transpose, convert, quantize, quantize_with_scales, dequantize, rms_norm, causal_conv, causal_conv_step,
]  # fmt: skip
