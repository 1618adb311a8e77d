"""Runs every GPU kernel under each tool of NVIDIA's compute-sanitizer, and holds its results against the CPU's.

docs/testing.md says which versions of the tools to use.
"""

import argparse
import functools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

# Each tool's own options. Kernels are named by patterns in their mangled names.
TOOLS = {
    # racecheck takes no proxy fence but the reader's own, and this kernel has no room for TEGULA_RACECHECK's barriers.
    "racecheck": ["--racecheck-fence-proxy-async=no", "--kernel-name-exclude=regex=sm90.*Plain.*Li512ELi64E"],
    "synccheck": [],
    # initcheck does not see the stores of TMA, which copies to the host and these two kernels read.
    "initcheck": ["--check-api-memory-access=no", "--kernel-name-exclude=regex=sm90.*(4Gate|ChannelSkips)"],
    "memcheck": [],
}


def moved(arguments, device):
    """Each tensor keeps its strides, in an allocation that is just as large as its own."""
    import torch

    import tegula

    storages = {}

    @functools.cache  # Two pools share one scale.
    def move(x):
        if isinstance(x, tegula.MlaCache):
            return replace(x, data=move(x.data), scale=move(x.scale))
        if not isinstance(x, torch.Tensor):
            return x
        own = x.untyped_storage()
        if own.data_ptr() not in storages:
            storages[own.data_ptr()] = torch.UntypedStorage(own.nbytes(), device=device).copy_(own)
        return x.new_empty(0, device=device).set_(storages[own.data_ptr()], x.storage_offset(), x.shape, x.stride())

    return {name: move(x) for name, x in arguments.items()}


def run_calls(calls, device, pattern=""):
    """Force each GPU kernel on each call that it takes, and return the names of those that are far from the CPU's."""
    import torch
    from torch.utils._pytree import tree_leaves

    import tegula

    wrong = []
    for call in calls:
        torch.manual_seed(0)
        arguments = call.make()
        expected = tree_leaves(call.function(**moved(arguments, "cpu"), kernel=None))
        for kernel in tegula.kernels():
            name = f"{call.name}: kernel {kernel.name}"
            if (kernel.operation, kernel.device) != (call.operation, "gpu") or not re.search(pattern, name):
                continue
            try:
                found = [x.cpu() for x in tree_leaves(call.function(**moved(arguments, device), kernel=kernel.name))]
            except ValueError as error:
                if "does not support" not in str(error):
                    raise
                continue
            pairs = [[x.float().nan_to_num(0, 0, 0) for x in pair] for pair in zip(found, expected, strict=True)]
            is_near = all((a - b).norm() <= 0.05 * b.norm() for a, b in pairs)
            print(f"{'ran' if is_near else 'WRONG:'} {name}", flush=True)
            wrong += [] if is_near else [name]
    return wrong


def sanitize(tool, shard, options):
    command = [options.sanitizer, f"--tool={tool}", *TOOLS[tool], "--error-exitcode=1", "--show-backtrace=no"]
    command += ["--num-cuda-barriers=96", "--max-connections=256"]
    command += [sys.executable, __file__, f"--shard={shard}", f"--jobs={options.jobs}", options.pattern]
    log = options.logs / f"{tool}-{shard}.log"
    # Without PyTorch's pool, each tensor has bounds of its own and starts uninitialized.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    with log.open("w") as file:
        status = subprocess.run(command, stdout=file, stderr=file, env=environment, check=False).returncode
    runs = sum(line.startswith("ran ") for line in log.read_text().splitlines())
    print(f"{tool}: {runs} calls, {'clean' if status == 0 else f'NOT CLEAN: see {log}'}", flush=True)
    return status == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the names of calls to run")
    parser.add_argument("--tool", action="append", choices=TOOLS, help="default: all four")
    parser.add_argument("--sanitizer", default="compute-sanitizer")
    parser.add_argument("--jobs", type=int, default=4, help="processes for each tool")
    parser.add_argument("--logs", type=Path, default=Path("build/sanitizer"))
    parser.add_argument("--shard", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.shard is not None:
        from kernel_calls import CALLS

        return bool(run_calls(CALLS[options.shard :: options.jobs], "cuda", options.pattern))
    options.logs.mkdir(parents=True, exist_ok=True)
    jobs = [(tool, shard) for tool in options.tool or TOOLS for shard in range(options.jobs)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return not all(list(pool.map(lambda job: sanitize(*job, options), jobs)))


if __name__ == "__main__":
    sys.exit(main())
