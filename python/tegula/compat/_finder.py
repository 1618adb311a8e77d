"""The import hook behind `install`."""

import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.torch_version import TorchVersion

OVERLAID = "__tegula__"
"""Marks an installed package's module that has been given tegula's functions."""

_PREFIX = "tegula.compat."


class Finder(importlib.metadata.DistributionFinder):
    """Takes over the import of each module `X` for which there is a `tegula.compat.X`."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        ours = _find_stand_in(name) if name.partition(".")[0] in self.names else None
        if ours is None:
            return None
        found = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        theirs = next((spec for spec in found if spec is not None), None)
        if theirs is not None and theirs.origin != ours.origin:
            theirs.loader = _Overlay(theirs.loader)
            return theirs
        alias = ModuleSpec(name, _Alias(), origin=ours.origin)
        alias.submodule_search_locations = ours.submodule_search_locations
        return alias

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context | None = None
    ) -> Iterable[importlib.metadata.Distribution]:
        """Answer for each package that is missing, or older than the release that its stand-in follows."""
        wanted = context.name.lower().replace("-", "_") if context and context.name else None
        for name in sorted(self.names):
            if wanted in (None, name):
                installed = PathFinder.find_distributions(self.Context(name=name))
                if all(_version(name) > distribution.version for distribution in installed):
                    yield _Distribution(name)


def _find_stand_in(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(_PREFIX + name)
    except ModuleNotFoundError:  # Not even its parent has one.
        return None


def _version(package: str) -> TorchVersion:
    return TorchVersion(importlib.import_module(_PREFIX + package).__version__)


class _Alias(Loader):
    """Gives `tegula.compat.X` for `X`. Both names get one module object, so its classes exist only once."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_PREFIX + module.__name__)


class _Overlay(Loader):
    """Runs the installed package's module, then puts tegula's functions and classes in place of its own."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        try:
            if self._theirs is not None:  # A namespace package has no loader.
                self._theirs.exec_module(module)
        except Exception as error:  # Its extension often fails to load, and tegula's functions need none of it.
            names["__getattr__"] = lambda name, error=error: _refuse(module, name, error)

        ours = importlib.import_module(_PREFIX + module.__name__)
        names[OVERLAID] = ours
        for name, value in vars(ours).items():
            if not name.startswith("_") and getattr(value, "__module__", "").startswith(_PREFIX):
                names[name] = value
        if "__version__" in vars(ours) and _version(module.__name__) > names.get("__version__", "0"):
            names["__version__"] = ours.__version__


def _refuse(module: ModuleType, name: str, error: Exception) -> None:
    raise AttributeError(
        f"tegula does not provide {module.__name__}.{name}, and the installed module failed to import: {error!r}"
    ) from error


class _Distribution(importlib.metadata.Distribution):
    """What `importlib.metadata` says of a stand-in: the version is the upstream release that it follows."""

    def __init__(self, package: str) -> None:
        self._package = package

    def read_text(self, filename: str) -> str | None:
        if filename == "METADATA":
            return f"Metadata-Version: 2.1\nName: {self._package}\nVersion: {_version(self._package)}\n"
        return self._package if filename == "top_level.txt" else None

    def locate_file(self, path: object) -> Path:
        return Path(__file__).parent / str(path)
