"""Results that must agree however the work is cut or laid out, from every kernel."""

import itertools
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from kernel_tables import each_kernel
from mla_cases import assert_matches, bounds_of, decode, kernels_for
from random_cases import Draw, labels, seeds
from ssd_cases import TOKENS, TOLERANCE, assert_close, same_bits

import tegula

pytestmark = pytest.mark.usefixtures("guards")


class Scan:
    operation, function, step = "ssd_scan", staticmethod(tegula.ssd_scan), staticmethod(tegula.ssd_step)

    def __init__(self, draw, length):
        self.case = draw.recurrence(1, length)
        self.new_states = partial(draw.states, self.case)


class Convolution:
    operation = "causal_conv"
    function, step = staticmethod(tegula.causal_conv), staticmethod(tegula.causal_conv_step)

    def __init__(self, draw, length):
        self.case = draw.convolution(1, length)
        channels, width = self.case["weight"].shape
        self.new_states = lambda count: draw.normal(count, channels, width - 1, dtype=self.case["x"].dtype)


layers = pytest.mark.parametrize("kind", [Scan, Convolution])


def tokens(case, begin, end):
    return case | {name: case[name][:, begin:end] for name in TOKENS if name in case}


def run(layer, case, initial, kernel):
    final = torch.full_like(initial, math.nan)
    return layer.function(**case, initial_states=initial, final_states=final, kernel=kernel), final


def assert_agree(found, expected, kernel):
    """Each side has its own roundings."""
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b.double(), 2 * TOLERANCE[expected[0].dtype], kernel)


@seeds(3)
@layers
def test_any_split_of_a_sequence_equals_one_pass(backend, kind, seed):
    draw = Draw(backend, seed)
    layer, cuts = kind(draw, 140), draw.cuts(140)
    initial = layer.new_states(1)

    def check(kernel):
        outs, state = [], initial
        for piece in itertools.pairwise(cuts):
            out, state = run(layer, tokens(layer.case, *piece), state, kernel if piece[0] < piece[1] else None)
            outs.append(out)
        assert_agree((torch.cat(outs, 1), state), run(layer, layer.case, initial, kernel), kernel)

    each_kernel(backend, layer.operation, check)


@seeds(4)
@layers
def test_packed_sequences_equal_separate_ones(backend, kind, seed):
    draw = Draw(backend, seed)
    layer, cuts = kind(draw, 140), sorted(set(draw.cuts(140, 6)))
    initial = layer.new_states(len(cuts) - 1)
    slots = dict.fromkeys(["initial_slots", "final_slots"], draw.indices(range(len(initial))))
    packing = {"cu_seqlens": draw.indices(cuts)} if seed < 2 else {"seq_idx": draw.indices([labels(cuts)])} | slots

    def check(kernel):
        pieces = zip(itertools.pairwise(cuts), initial.split(1), strict=True)
        outs, finals = zip(*(run(layer, tokens(layer.case, *piece), own, kernel) for piece, own in pieces), strict=True)
        assert_agree(run(layer, layer.case | packing, initial, kernel), (torch.cat(outs, 1), torch.cat(finals)), kernel)

    each_kernel(backend, layer.operation, check)


@seeds(3)
@layers
def test_a_prefill_and_then_steps_equal_one_prefill(backend, kind, seed):
    draw = Draw(backend, seed)
    prompt = draw.randint(1, 80)
    layer, cuts = kind(draw, prompt + 6), [prompt + cut for cut in sorted(set(draw.cuts(6)))]
    initial = layer.new_states(1)
    expected = run(layer, layer.case, initial, None)

    def check(kernel):
        out, state = run(layer, tokens(layer.case, 0, prompt), initial, None)
        steps = [layer.step(state, **tokens(layer.case, *piece), kernel=kernel) for piece in itertools.pairwise(cuts)]
        assert_agree((torch.cat([out, *steps], 1), state), expected, kernel)

    each_kernel(backend, layer.step.__name__, check)


@seeds(4)
def test_merged_halves_equal_the_whole(backend, seed):
    draw = Draw(backend, seed)
    if seed % 2:
        call = draw.attention(sparse=True)
        parts = call["indices"].tensor_split([draw.randint(1, call["indices"].shape[-1] - 1)], -1)
        halves = [call | {"indices": indices} for indices in parts]
    else:
        call = draw.attention(page_size=16)
        pages = draw.randrange(call["page_table"].shape[1])
        first = call["lengths"].clamp(max=16 * pages)
        rest = {"lengths": call["lengths"] - first, "page_table": call["page_table"][:, pages:]}
        halves = [call | {"lengths": first}, call | rest]
    bounds = {"tolerance": 8e-3} | {name: 2 * bound for name, bound in bounds_of(call).items() if name != "tolerance"}
    for kernel in kernels_for(backend, call):
        merged = tegula.merge_attention(*zip(*(decode(half, kernel=kernel) for half in halves), strict=True))
        assert_matches(merged, [x.double() for x in decode(call, kernel=kernel)], kernel, **bounds)


@seeds(4)
def test_the_order_of_pages_does_not_matter(backend, seed):
    """Where pages lie in the pool changes no bit. Without a mask, their order in a request changes only roundings."""
    draw = Draw(backend, seed)
    call = draw.attention()
    cache = call["cache"] if isinstance(call["cache"], tegula.MlaCache) else tegula.MlaCache(call["cache"])
    order = torch.randperm(len(cache.data), device=backend.device)
    raw = cache.data.view(torch.uint8)
    moved = raw.new_empty_strided(raw.shape, raw.stride()).copy_(raw[order]).view(cache.data.dtype)
    table = order.argsort()[call["page_table"].clamp(0, len(order) - 1)].int()
    shuffled = call["page_table"].clone()
    for row, length in zip(shuffled, call["lengths"].tolist(), strict=True):
        whole = length // raw.shape[1]
        row[:whole] = row[torch.randperm(whole)]
    for kernel in kernels_for(backend, call):
        expected = decode(call, kernel=kernel)
        found = decode(call | {"cache": replace(cache, data=moved), "page_table": table}, kernel=kernel)
        assert all(map(same_bits, found, expected)), kernel
        found = decode(call | {"page_table": shuffled}, kernel=kernel)
        assert_matches(found, [x.double() for x in expected], kernel, tolerance=8e-3)
