"""The calls that compute-sanitizer is given leave no kernel out."""

import pytest
from kernel_calls import CALLS
from kernel_tables import each_that_supports

import tegula


@pytest.mark.parametrize("backend", ["emulated"], indirect=True)
def test_each_kernel_takes_one_of_the_calls(backend):
    # Some tables run as a part of another's calls.
    partners = {"causal_conv": "causal_conv_backward", "rms_norm": "rms_norm_backward", "mla_gather": "mla_write"}
    for operation in {kernel.operation for kernel in tegula.kernels()} - {"mla_schedule"}:
        left = set(backend.kernels(operation))
        for call in (call for call in CALLS if left and call.operation == partners.get(operation, operation)):
            left -= set(each_that_supports(left, lambda kernel, call=call: call.function(**call.make(), kernel=kernel)))
        assert not left, operation
