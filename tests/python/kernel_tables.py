"""Forces the kernels of an operation in turn."""


def each_that_supports(kernels, run):
    """What `run(kernel)` gives, for each of the named kernels that takes the call."""
    found = {}
    for kernel in kernels:
        try:
            found[kernel] = run(kernel)
        except ValueError as error:
            if "does not support this call" not in str(error):
                raise
    return found


def each_kernel(backend, operation, run):
    """The same for the kernels of a back end, of which one at least must take the call."""
    found = each_that_supports(backend.kernels(operation), run)
    assert found, "no kernel takes this call"
    return found
