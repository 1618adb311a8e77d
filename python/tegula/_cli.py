"""The `tegula` command."""

import argparse
import importlib.util
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from tegula import _demo, _library, bench, compat
from tegula._info import build_info, device_name, kernels


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = _parser().parse_args(arguments)
    status: int = options.command(options)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tegula", description="Kernels for the sequence layers of language models.")
    parser.add_argument("--version", action="version", version=f"tegula {build_info().version}")
    commands = parser.add_subparsers(required=True, metavar="command")
    placed = argparse.ArgumentParser(add_help=False)
    placed.add_argument(
        "--device", type=_device, default="best", help="cpu, cuda or cuda:N (default: the best present)"
    )

    commands.add_parser("info", help="show the build, the devices and the kernels").set_defaults(command=_info)

    demo = commands.add_parser("demo", parents=[placed], help="check and time MLA decode and the Mamba-2 scan")
    demo.set_defaults(command=lambda options: 0 if _demo.run(options.device) else 1)

    timing = commands.add_parser("bench", parents=[placed], help="time operations against limits and peers")
    timing.add_argument("patterns", nargs="*", help="run the rows whose name contains one of these; * is a wildcard")
    timing.add_argument("--list", action="store_true", help="name the rows without running them")
    timing.add_argument("--json", action="store_true", help="print JSON instead of a table")
    timing.add_argument(
        "--plot",
        nargs="?",
        const="bench.png",
        type=_chart,
        metavar="FILE",
        help="draw a chart (default: bench.png)",
    )
    source = timing.add_mutually_exclusive_group()
    source.add_argument("--models", action="store_true", help="time patched transformers models, not operations")
    source.add_argument("--sweep", type=int, metavar="N", help="time N random problems; rank them by time over floor")
    source.add_argument("--shapes", action="store_true", help="time real models' shapes; rank them against tuned rows")
    timing.add_argument("--seed", type=int, default=0, help="of the sweep")
    timing.add_argument(
        "--interface", action="append", choices=bench.INTERFACES, help="of the sweep; may repeat (default: all)"
    )
    timing.add_argument("--kernel", help="force one of the kernels that `tegula info` lists")
    timing.add_argument("--no-peers", dest="peers", action="store_false", help="time only tegula")
    timing.set_defaults(command=_bench)
    return parser


def _gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _has_kernels(gpu: torch.device) -> bool:
    try:
        _library.native.check_gpu(gpu.index)
    except (RuntimeError, ValueError):
        return False
    return True


def _device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    usable = [*filter(_has_kernels, _gpus()), torch.device("cpu")]
    for device in usable:
        if name in ("best", device.type, str(device)):
            return device
    raise argparse.ArgumentTypeError(f"must be one of {', '.join(map(str, usable))} here, found {name!r}")


def _chart(name: str) -> Path:
    path = Path(name)
    if path.suffix not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must be a .png, .svg or .pdf file in a folder that exists, found {name!r}")
    return path


def _info(_options: argparse.Namespace) -> int:
    build = build_info()
    print(f"tegula {build.version}")
    print(f"  compiler   {build.compiler}")
    print(f"  GPU code   {build.gpu or 'none: built without nvcc'}")
    print(f"  PyTorch    {torch.__version__}")
    print(f"  stand-ins  {', '.join(compat.packages())}")

    print("\nDevices")
    print(f"  cpu      {device_name(torch.device('cpu'))}")
    for gpu in _gpus():
        print(f"  {gpu!s:8} {device_name(gpu)}{'' if _has_kernels(gpu) else ' (this build has no code for it)'}")

    print("\nKernels, in order of preference")
    ordered = sorted(kernels(), key=lambda kernel: (kernel.operation, kernel.device))
    width = max(len(kernel.operation) for kernel in ordered)
    for (operation, device), group in itertools.groupby(ordered, lambda kernel: (kernel.operation, kernel.device)):
        print(f"  {operation:{width}}  {device}  {', '.join(kernel.name for kernel in group)}")
    return 0


def _bench(options: argparse.Namespace) -> int:
    for option, package in (("plot", "matplotlib"), ("models", "transformers")):
        if getattr(options, option) and importlib.util.find_spec(package) is None:
            print(f"tegula bench: --{option} needs {package}; run `pip install {package}`", file=sys.stderr)
            return 2
    if options.shapes:
        rows = bench.select(bench.shapes(options.device), *options.patterns)
    elif options.sweep is None:
        rows = bench.rows(options.device, *options.patterns, models=options.models)
    else:
        interfaces = ["python"] if options.kernel else options.interface or bench.INTERFACES
        rows = bench.select(bench.sweep(options.device, options.sweep, options.seed, interfaces), *options.patterns)
    if not rows:
        print(f"tegula bench: no row matches {options.patterns}; `tegula bench --list` names them", file=sys.stderr)
        return 2
    if options.list:
        print("\n".join(row.name for row in rows))
        return 0

    results = bench.run(rows, options.device, kernel=options.kernel, peers=options.peers and options.sweep is None)
    if options.sweep or options.shapes:
        results.sort(key=lambda result: result.distance, reverse=True)
    if options.json:
        print(bench.to_json(results, options.device))
    else:
        print(f"{device_name(options.device)}: {bench.limits(options.device)}\n\n{bench.table(results)}")
    if options.plot:
        bench.plot(results, options.plot, device_name(options.device))
        print(f"wrote {options.plot}", file=sys.stderr)
    return 0 if all(result.us is not None for result in results) else 1
