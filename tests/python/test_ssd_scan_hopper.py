"""The Hopper scan, where so few heads are cut into so many pieces that a launch of its own adds them up."""

import math

import pytest
from ssd_cases import DTYPES, assert_close, expectation, in_place, run, same_bits, scaled, scan_inputs, starts

pytestmark = pytest.mark.parametrize(
    "backend", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture
def length(backend, request):
    if backend.name == "emulated":
        request.getfixturevalue("emulator").set_multiprocessors(96)
    return scaled(backend, 2500, 9000)


@pytest.mark.parametrize(("heads", "state", "dtype"), [(1, 136, "bf16"), (3, 72, "fp16")])
@pytest.mark.parametrize("packed", [False, True])
def test_many_pieces(backend, length, heads, state, dtype, packed):
    case = in_place(scan_inputs(backend, 1, length, heads, 8, state, 1, DTYPES[dtype]), 4 if packed else 1)
    case["A"] /= 30  # The slowest head remembers the whole row.
    if packed:
        case["cu_seqlens"] = starts(case, [700, 0, 68, length - 768])
    found = run(case, "sm90")
    for name, expected in expectation(case).items():
        assert_close(found[name], expected, 3e-3 if dtype == "bf16" else 1e-3, name)


def test_nan_stays_in_its_sequence(backend, length):
    case = scan_inputs(backend, 1, length, 1, 8, 136, 1)
    case["cu_seqlens"] = starts(case, [700, length - 700])
    clean = run(case, "sm90")["out"]
    case["dt"][:, :700] = math.nan
    assert same_bits(run(case, "sm90")["out"][:, 700:], clean[:, 700:])
