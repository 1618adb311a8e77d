"""What an engine relies on: schedules, reproducible bits, workspaces, graphs and the handling of bad indices."""

import math

import pytest
import torch
from mla_cases import assert_matches, check, decode, make_call, schedule_of, tuned_kernels

import tegula
from tegula.reference import mla as reference

SMALL = (320, 256)


def shared_tiles(call):
    return schedule_of(call)[:, 3].tolist()


@pytest.mark.parametrize("multiprocessors", [1, 2, 3, 7, 16])
@pytest.mark.parametrize("heads", [8, 128])
def test_any_number_of_multiprocessors(emulator, multiprocessors, heads):
    emulator.set_multiprocessors(multiprocessors)
    check(make_call("cpu", [0, 500, 3, 3, 130], heads=heads, widths=SMALL, sinks=True), ["sm90", "gpu"])


@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}])
@pytest.mark.parametrize("lengths", [[450, 500], [100, 70], [450, 380]])
def test_equal_requests_get_gangs_of_their_own(emulator, lengths, options):
    emulator.set_multiprocessors(6)
    check(make_call("cpu", lengths), [None, "gpu"], **options)


def test_one_long_request_among_many(emulator):
    emulator.set_multiprocessors(40)
    check(make_call("cpu", [1] * 9 + [2600] + [1] * 11, heads=2, widths=SMALL), ["sm90", "gpu"])


def test_a_batch_longer_than_a_block(backend):
    batch = 5000 if backend.name == "cuda" else 520
    call = make_call(backend.device, [j % 90 for j in range(batch)], heads=2, widths=(256, 256), table=None)
    if backend.name == "emulated":  # Most requests have no query, which keeps this quick.
        starts = torch.arange(batch + 1, dtype=torch.int32) // 40
        call |= {"q": call["q"][:13, 0], "query_starts": starts}
    check(call, tuned_kernels(backend))


def test_the_schedule_finds_prefixes(backend):
    prefixes = [([0, 1, 2, 3, 5, 6], 512), ([0, 3, 6], 4096)]
    call = make_call(backend.device, [4200, 600, 700, 4300, 4300, 513, 4097], widths=(8, 8), prefixes=prefixes)
    assert shared_tiles(call) == ([0] * 7 if backend.name == "cpu" else [64, 8, 8, 64, 0, 8, 64])


@pytest.mark.parametrize(
    ("heads", "queries", "kv_heads", "page_size"), [(16, 1, 1, 64), (20, 3, 1, 16), (8, 2, 2, 1), (4, 1, 1, 200)]
)
def test_shared_prefixes(backend, heads, queries, kv_heads, page_size):
    options = {"heads": heads, "queries": queries, "kv_heads": kv_heads, "page_size": page_size, "table": "flat"}
    lengths = [700, 90, 650, 641, 660]
    call = make_call(
        backend.device, lengths, prefixes=[([0, 2, 3, 4], 640)], widths=SMALL, causal=True, sinks=True, **options
    )
    schedule = schedule_of(call)
    assert backend.name == "cpu" or schedule[:, 3].count_nonzero() == 4
    check(call, tuned_kernels(backend), schedule=schedule)


@pytest.mark.parametrize("change", ["page", "shorter", "everything"])
def test_a_stale_schedule_is_never_wrong(backend, change):
    options = {"heads": 48, "widths": SMALL}
    call = make_call(backend.device, [640, 600, 590, 700], prefixes=[([0, 1, 2, 3], 576)], **options)
    schedule = schedule_of(call)
    if change == "page":
        call["page_table"][2, 4] = call["page_table"][0, 9]
    elif change == "shorter":
        call["lengths"][1], call["lengths"][3] = 0, 300
    else:
        call = make_call(backend.device, [5, 700, 200, 64], queries=1, causal=True, **options)
    check(call, tuned_kernels(backend), schedule=schedule)


@pytest.mark.gpu
def test_many_requests_share_prefixes():
    prefixes = [(range(0, 100, 2), 8192), (range(1, 40, 2), 1024)]
    call = make_call("cuda", [8200 + 7 * j for j in range(100)], prefixes=prefixes)
    check(call, [None], schedule=schedule_of(call))


@pytest.mark.parametrize("heads", [16, 128])
def test_batch_invariance(backend, heads):
    lengths = [9000, 70, 600, 30000] * 10 if backend.name == "cuda" else [300, 70, 600]
    call = make_call(backend.device, lengths, heads=heads, widths=SMALL, batch_invariant=True)
    together = decode(call)
    for index in (0, len(lengths) - 1):
        one = slice(index, index + 1)
        alone = call | {name: call[name][one] for name in ("q", "lengths", "page_table")}
        ragged = call | {
            "q": call["q"][index],
            "query_starts": (torch.arange(len(lengths) + 1) > index).int().to(backend.device),
        }
        for found in (decode(alone), decode(ragged)):
            assert all(torch.equal(a.flatten(), b[one].flatten()) for a, b in zip(found, together, strict=True))


@pytest.mark.parametrize("format", ["plain", "e4m3"])
def test_batch_invariance_across_heights_of_blocks(backend, format):
    """Alone, the request's 24 rows fill one block. Among requests without queries, blocks are planned for 8."""
    call = make_call(backend.device, [700, 9, 9], heads=8, queries=3, format=format, fp8_q=format == "e4m3")
    alone = call | {name: call[name][:1] for name in ("q", "lengths", "page_table")}
    ragged = call | {"q": call["q"][0], "query_starts": torch.tensor([0, 3, 3, 3]).int().to(backend.device)}
    kernel = None if backend.name == "cpu" else "gpu"
    results = [decode(one, kernel=kernel, batch_invariant=True) for one in (alone, ragged)]
    assert all(torch.equal(a.flatten(), b.flatten()) for a, b in zip(*results, strict=True))


def test_batch_invariance_over_several_launches(backend):
    call = make_call(backend.device, [300, 1, 2], heads=1024, widths=(256, 256), page_size=16384)
    assert tegula.mla_decode_workspace(**call, batch_invariant=True) < 160 << 20
    check(call, tuned_kernels(backend)[:1], batch_invariant=True)


def test_any_workspace_gives_the_same_bits(backend):
    call = make_call(backend.device, [900, 100], widths=SMALL)
    size = tegula.mla_decode_workspace(**call)
    expected = decode(call)
    for byte in (0, 1, 255):
        memory = torch.full((size + 64,), byte, dtype=torch.uint8, device=backend.device)
        assert all(map(torch.equal, decode(call, workspace=memory[16 : 16 + size]), expected))
        assert (memory[:16] == byte).all()
        assert (memory[16 + size :] == byte).all()


def test_the_workspace_of_a_long_query_is_small(emulator):
    emulator.set_multiprocessors(132)
    q = torch.empty(1, 1, 1, 576, dtype=torch.bfloat16).expand(2, 512, 128, 576)
    size = tegula.mla_decode_workspace(**make_call("cpu", [600, 600]) | {"q": q})
    assert size < 16 << 20


@pytest.mark.parametrize("heads", [2, 128])
@pytest.mark.parametrize(
    ("name", "value"), [("page_table", -1), ("page_table", 9), ("lengths", -5), ("lengths", 2**31 - 1)]
)
def test_a_bad_index_harms_only_its_request(backend, name, value, heads):
    call = make_call(backend.device, [70, 250, 100], heads=heads, widths=SMALL)
    expected = reference.mla_decode(**call)
    call[name][(1, 2) if name == "page_table" else 1] = value
    if backend.name == "cpu":
        with pytest.raises(ValueError, match=f"{name}.* must .* found {value}"):
            decode(call)
        return
    for kernel in backend.kernels("mla_decode") if heads == 2 else tuned_kernels(backend):
        out, lse = tegula.mla_decode(**call, out=torch.zeros_like(expected[0]).bfloat16(), kernel=kernel)
        assert out[1].isnan().all()
        assert lse[1].isnan().all()
        assert_matches((out[::2], lse[::2]), (expected[0][::2], expected[1][::2]), kernel)


@pytest.mark.parametrize("name", ["query_starts", "page_starts"])
def test_starts_out_of_order_stay_in_bounds(backend, name):
    call = make_call(backend.device, [70, 250, 100, 300], queries=[1, 2, 1, 1], widths=SMALL, table="flat")
    expected = reference.mla_decode(**call)
    call[name][1], call[name][2] = -7, 1
    if backend.name == "cpu":
        with pytest.raises(ValueError, match=rf"{name}\[1\] must be"):
            decode(call)
    else:  # The last request is not concerned.
        assert_matches([x[5] for x in decode(call)], [x[5] for x in expected])


def test_a_nan_stays_in_its_request(backend):
    call = make_call(backend.device, [600, 600, 600], widths=SMALL, prefixes=[([0, 1, 2], 576)])
    expected = reference.mla_decode(**call)
    call["q"][1, 0, 0] = math.nan
    call["cache"][call["page_table"][1, 9], 0] = math.nan
    out, lse = decode(call, schedule=schedule_of(call))
    assert out[1].isnan().all()
    assert_matches((out[::2], lse[::2]), (expected[0][::2], expected[1][::2]))


def test_nothing_to_do(backend):
    call = make_call(backend.device, [0, 0])
    out, lse = decode(call | {"cache": call["cache"][:0], "page_table": call["page_table"][:, :0]})
    assert not out.any()
    assert (lse == -math.inf).all()
    out, _ = decode(call | {name: call[name][:0] for name in ("q", "lengths", "page_table")})
    assert out.shape == (0, 1, 16, 512)


@pytest.mark.gpu
def test_streams_and_graphs_share_no_workspace():
    calls = [make_call("cuda", [20000, 9000], heads=16) for _ in range(3)]
    expected = [tegula.mla_decode(**call)[0] for call in calls]
    streams, graph = [torch.cuda.Stream() for _ in calls], torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[0]):
        tegula.mla_decode(**calls[0])
    with torch.cuda.graph(graph, stream=streams[0]):
        replayed, _ = tegula.mla_decode(**calls[2])

    found = []
    for stream in streams:  # So that all three queues are full when they start.
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)
    for number in [0] * 10 + [1] * 10:
        with torch.cuda.stream(streams[number]):
            found.append((tegula.mla_decode(**calls[number])[0], expected[number]))
        with torch.cuda.stream(streams[2]):
            graph.replay()
            found.append((replayed.clone(), expected[2]))
    torch.cuda.synchronize()
    assert all(torch.equal(*pair) for pair in found)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 128])
def test_graph_replay_follows_new_lengths_and_pages(heads):
    call = make_call("cuda", [3072] * 6, heads=heads, prefixes=[(range(6), 2048)])
    schedule = schedule_of(call)
    decode(call, schedule=schedule)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [decode(call, schedule=schedule) for _ in range(2)]
    for lengths in ([3072] * 6, [1, 3000, 0, 2048, 2049, 77]):
        call["lengths"].copy_(torch.tensor(lengths))
        graph.replay()
        assert_matches(results[0], reference.mla_decode(**call))
        assert torch.equal(results[0][0], results[1][0])
        call["page_table"][1, :48] = call["page_table"][1, :48].flip(0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"q": c["q"].float()}, "q must have dtype bfloat16 or float16, found float32"),
        (lambda c: {"q": c["q"][0]}, r"q must have shape \[batch, queries, heads, width\]"),
        (lambda c: {"q": c["q"].mT.contiguous().mT}, "q must have stride 1"),
        (lambda c: {"cache": c["cache"].half()}, "cache must have dtype bfloat16"),
        (lambda c: {"cache": c["cache"][..., :8]}, "cache must have shape .*width=24"),
        (lambda c: {"cache": c["cache"].expand(-1, -1, 3, -1)}, "KV heads that divides q's 16 heads, found 3"),
        (lambda c: {"lengths": c["lengths"][:1]}, r"lengths must have shape \[batch=2\]"),
        (lambda c: {"lengths": [5, 5]}, "lengths must be a tensor"),
        (lambda c: {"page_table": c["page_table"].float()}, "page_table must have dtype int32"),
        (lambda c: {"page_table": None}, r"cache must have shape \[batch=2"),
        (lambda c: {"value_width": None, "out": None}, "value_width must be"),
        (lambda c: {"value_width": 25, "out": None}, "value_width.* from 1 to q's width of 24, found 25"),
        (lambda c: {"out": c["q"][..., :16]}, "out must not overlap q"),
        (lambda c: {"mask": c["q"].new_ones(2, 2, 1, dtype=torch.bool)}, "mask must have at least 2 columns"),
        (lambda c: {"sinks": c["q"].new_ones(16)}, "sinks must have dtype float32"),
        (lambda c: {"scale": math.inf}, "scale must be finite"),
        (lambda c: {"schedule": schedule_of(c)[:1]}, r"schedule must have shape \[batch=2"),
        (lambda c: {"kernel": "none"}, "kernel must be one of"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(backend, change, message):
    call = make_call(backend.device, [5, 5], queries=2, widths=(24, 16))
    out = call["q"].new_zeros(2, 2, 16, 16)
    with pytest.raises(ValueError, match=message):
        tegula.mla_decode(**call | {"out": out} | change(call))
    assert not out.any()


def test_a_small_workspace_is_refused(backend):
    call = make_call(backend.device, [5])
    with pytest.raises(ValueError, match=r"workspace must hold \d+ bytes, found 16"):
        decode(call, workspace=torch.empty(16, dtype=torch.uint8, device=backend.device))


def test_a_backward_pass_raises():
    call = make_call("cpu", [5], widths=(24, 16))
    call["q"].requires_grad_()
    with pytest.raises(NotImplementedError, match="no backward"):
        tegula.mla_decode(**call)[0].sum().backward()
