"""Calls beside other work: from several threads and streams, on part of a GPU, and replayed without end."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from mla_cases import make_call, make_sparse_call, schedule_of
from ssd_cases import gpu_only, scan_inputs, starts
from torch.utils._pytree import tree_leaves

import tegula


def training(function, inputs):
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items() if torch.is_tensor(x)}
    out = function(**inputs | leaves)
    return out.detach(), torch.autograd.grad(out, list(leaves.values()), out.detach())


def every_operation(backend):
    """At sizes that split the work among blocks, which is where kernels could come to wait for each other."""
    scale = 16 if backend.name == "cuda" else 1
    normal = partial(torch.randn, dtype=torch.bfloat16, device=backend.device)
    lengths = [300 * scale, 1, 130 * scale, 128 * scale]
    shared = make_call(backend.device, lengths, prefixes=[([0, 2, 3], 128 * scale)])
    decodes = [
        shared | {"schedule": schedule_of(shared)},
        make_call(backend.device, lengths, heads=128),
        make_sparse_call(backend.device, (2, 2), 64 * scale, heads=128, format="deepseek_v32"),
    ]
    rows = normal(2, 100 * scale, 512)
    return [
        *(partial(tegula.mla_decode, **call) for call in decodes),
        partial(training, tegula.ssd_scan, scan_inputs(backend, 1, 400 * scale, 4, 64, 128, 1)),
        partial(training, tegula.causal_conv, {"x": rows, "weight": normal(512, 4)}),
        partial(training, tegula.rms_norm, {"x": rows, "weight": normal(512), "z": rows.flip(0)}),
        partial(tegula.permute, rows, (2, 0, 1)),
        partial(tegula.quantize, rows, torch.int8, block="tensor"),
    ]


def results(calls):
    return [x for call in calls for x in tree_leaves(call())]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_threads_with_streams_of_their_own(backend):
    calls = every_operation(backend)
    expected = [x.cpu() for x in results(calls)]

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream() if backend.name == "cuda" else None):
            passes = [results(calls) for _ in range(3)]
            return [[x.cpu() for x in found] for found in passes]

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(work, range(4))), [[expected] * 3] * 4)


@gpu_only
def test_beside_a_kernel_that_fills_the_gpu(backend):
    calls = every_operation(backend)
    expected = results(calls)
    rival = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(50):
            rival @ rival
    assert_same([results(calls) for _ in range(3)], [expected] * 3)


@gpu_only
@pytest.mark.skipif(torch.version.hip is not None, reason="needs CUDA's green contexts")
def test_on_sixteen_multiprocessors(backend):
    calls = every_operation(backend)
    expected = results(calls)
    part = torch.cuda.green_contexts.GreenContext.create(16)
    torch.cuda.synchronize()
    with torch.cuda.stream(part.Stream()):
        found = results(calls)
        torch.cuda.current_stream().synchronize()
    assert_same(found, expected)


@gpu_only
def test_100_000_replays_with_changing_lengths(backend):
    decode = make_call("cuda", [3000] * 6)
    scan = scan_inputs(backend, 1, 512, 4, 64, 128, 1)
    lengths = torch.randint(3001, (7, 6), dtype=torch.int32, device="cuda")
    boundaries = torch.stack([starts(scan, [cut, 512 - cut]) for cut in torch.randint(513, (7,)).tolist()])
    turn = torch.zeros(1, dtype=torch.long, device="cuda")

    def step():
        turn.add_(1).remainder_(7)
        attended, _ = tegula.mla_decode(**decode | {"lengths": lengths[turn][0]})
        return torch.cat([attended.flatten(), tegula.ssd_scan(**scan, cu_seqlens=boundaries[turn][0]).flatten()])

    expected = torch.stack([step() for _ in range(7)]).roll(1, 0)
    wrong = torch.zeros_like(expected[:1], dtype=torch.bool)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        wrong |= step() != expected[turn]
    held = torch.cuda.memory_reserved()
    for _ in range(100_000):
        graph.replay()
    assert turn.item() == 100_000 % 7
    assert not wrong.any()
    assert torch.cuda.memory_reserved() == held
