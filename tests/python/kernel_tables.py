"""Forces the kernels of an operation in turn."""


def each_kernel(backend, operation, run):
    """What `run(kernel)` gives, for each kernel of the back end that takes the call."""
    found = {}
    for kernel in backend.kernels(operation):
        try:
            found[kernel] = run(kernel)
        except ValueError as error:
            if "does not support this call" not in str(error):
                raise
    assert found, "no kernel takes this call"
    return found
