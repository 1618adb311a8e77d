"""Stand-ins for other libraries: their module names and signatures, on tegula's kernels."""

import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import pkgutil
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

__all__ = ["install", "is_stand_in", "packages"]


def packages() -> list[str]:
    """Name the packages that `install` can provide."""
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def install(*names: str) -> None:
    """Make `flash_mla`, `mamba_ssm` and `causal_conv1d` import as tegula's kernels, for the rest of this process.

    Call this before importing a model's code, which looks the packages up only once. With `names`, only those packages
    are provided. A stand-in hides an installed package of the same name.
    """
    available = packages()
    for name in names or available:
        if name not in available:
            raise ValueError(f"tegula.compat.install: a name must be one of {available}, found {name!r}")
        loaded = sys.modules.get(name)
        if loaded is not None and not is_stand_in(loaded):
            raise RuntimeError(f"tegula.compat.install: {name} is already imported; call install() before that import")
    _finder.names.update(names or available)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def is_stand_in(module: ModuleType) -> bool:
    """Tell tegula's stand-in from the package that it stands in for."""
    return module.__name__.startswith(f"{__name__}.")


class _Distribution(importlib.metadata.Distribution):
    """What `importlib.metadata` says of a stand-in: the version is the upstream release that it follows."""

    def __init__(self, package: str) -> None:
        self._package = package

    def read_text(self, filename: str) -> str | None:
        if filename == "METADATA":
            version = importlib.import_module(f"{__name__}.{self._package}").__version__
            return f"Metadata-Version: 2.1\nName: {self._package}\nVersion: {version}\n"
        return self._package if filename == "top_level.txt" else None

    def locate_file(self, path: object) -> Path:
        return Path(__file__).parent / str(path)


class _Finder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    """Gives `tegula.compat.X` for `X`. Both names get one module object, so its classes exist only once."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in self.names:
            return None
        ours = importlib.util.find_spec(f"{__name__}.{name}")
        if ours is None:
            return None
        alias = ModuleSpec(name, self, origin=ours.origin)
        alias.submodule_search_locations = ours.submodule_search_locations
        return alias

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"{__name__}.{module.__name__}")

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context | None = None
    ) -> Iterable[importlib.metadata.Distribution]:
        wanted = context.name.lower().replace("-", "_") if context and context.name else None
        return [_Distribution(name) for name in sorted(self.names) if wanted in (None, name)]


_finder = _Finder()
