"""The check that includes go one way."""

import runpy
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[2] / "tools" / "check_includes.py"
pytestmark = pytest.mark.skipif(not TOOL.exists(), reason="needs a checkout")


@pytest.mark.parametrize(
    ("name", "header", "message"),
    [
        ("tegula/math/a.h", "tegula/tile/b.h", "math comes before the tile layer"),
        ("tegula/tile/a.h", "ssd/b.h", "the tile layer comes before ssd"),
        ("ssd/a.cu", "tegula/mixer.h", "ssd comes before mixer"),
        ("ssd/a.cpp", "bindings/b.h", "ssd comes before the bindings"),
        ("ssd/a.cu", "ssd/ssd.cpp", "not a header's name"),
        ("tegula/ssd.h", "runtime/b.h", "not installed"),
        ("tegula/ssd.h", "tegula/math/b.h", "may not include"),
        ("ssd/a.cu", "cuda_runtime.h", "may not include"),
        ("ssd/a.cpp", "tvm/ffi/any.h", "may not include"),
        ("ssd/a.h", "ssd/a.h", "include each other"),
        ("new/a.h", "ssd/a.h", "in no layer"),
    ],
)
def test_faults_are_named(name, header, message):
    own = {header: []} if not header.startswith(("cuda", "tvm")) else {}
    (fault,) = runpy.run_path(str(TOOL))["faults"](own | {name: [header]})
    assert message in fault
