"""Checks that includes go one way: from each layer to itself, and to the layers before it."""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# Each layer's files, by the names that they are included under. An operation's folder comes with its public header.
LAYERS = {
    "the API's types": r"tegula/(cache_format|context|error|info|tensor)\.h",
    "math": r"tegula/math/",
    "the instructions": r"tegula/tile/arch/",
    "the tile layer": r"tegula/tile/",
    "the runtime": r"runtime/",
    "the CPU's vectors": r"cpu/",
    **{name: rf"{name}/|tegula/{name}\.h" for name in ["layout", "mla", "ssd", "conv", "norm", "mixer"]},
    "the bindings": r"bindings/",
}

# What a header's name starts with, and the only files that may include it.
CONFINED = {
    r"cuda|hip/": r"tegula/math/|tegula/tile/arch/",
    r"tvm/|dlpack/": r"bindings/",
    r"tegula/math/|tegula/tile/": r"(?!tegula/\w+\.h)",
    r"tegula/tile/": r"(?!cpu/|\w+/cpu)",
    r"cpu/(?!level\.h)": r"cpu/|\w+/cpu",
}


def read_includes(root: Path) -> dict[str, list[str]]:
    """What each of the library's files includes."""
    return {
        path.relative_to(folder).as_posix(): re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.M)
        for folder in (root / "include", root / "src")
        for path in sorted(folder.rglob("*"))
        if path.suffix in (".h", ".cpp", ".cu")
    }


def faults(includes: dict[str, list[str]]) -> Iterator[str]:
    order = list(LAYERS)
    layer = {name: next((key for key in order if re.match(LAYERS[key], name)), None) for name in includes}
    for name, headers in includes.items():
        if (own := layer[name]) is None:
            yield f"{name} is in no layer"
            continue
        for header in headers:
            if (other := layer.get(header)) and order.index(other) > order.index(own):
                yield f"{name} includes {header}, but {own} comes before {other}"
            elif header.endswith((".cpp", ".cu")) or ".." in header:
                yield f"{name} includes {header}, which is not a header's name from include/ or src/"
            elif name.startswith("tegula/") and header in includes and not header.startswith("tegula/"):
                yield f"{name} includes {header}, which is not installed"
            elif any(re.match(kind, header) and not re.match(users, name) for kind, users in CONFINED.items()):
                yield f"{name} may not include {header}"
    try:
        graphlib.TopologicalSorter(includes).prepare()
    except graphlib.CycleError as error:
        yield f"these include each other: {', '.join(error.args[1])}"


def main() -> int:
    found = list(faults(read_includes(ROOT)))
    print(*found or ["includes: ok"], sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
