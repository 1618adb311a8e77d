"""What this build holds."""

from typing import NamedTuple

from tegula import _library


class BuildInfo(NamedTuple):
    version: str
    compiler: str
    gpu: str
    """The GPU toolkit and architectures; empty in a CPU-only build."""


class KernelInfo(NamedTuple):
    operation: str
    name: str
    device: str
    """Either "cpu" or "gpu"."""


def build_info() -> BuildInfo:
    """Describe the compiled library."""
    return BuildInfo(*map(str, _library.native.describe_build()))


def kernels() -> list[KernelInfo]:
    """List every kernel, those of one operation in order of preference. Pass a name as `kernel=` to force it."""
    return [KernelInfo(*map(str, row)) for row in _library.native.list_kernels()]
