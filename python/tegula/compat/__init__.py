"""Stand-ins for other libraries: their module names and signatures, on tegula's kernels."""

import pkgutil
import sys
import warnings
from types import ModuleType

from tegula.compat._finder import OVERLAID, Finder

__all__ = ["install", "is_stand_in", "packages"]

# A function that the users of each package look up.
_LOOKED_UP = {
    "causal_conv1d": "causal_conv1d_fn",
    "flash_mla": "flash_mla_with_kvcache",
    "mamba_ssm": "selective_state_update",
}

_hook = Finder()


def packages() -> list[str]:
    """Name the packages that `install` can provide."""
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def install(*names: str) -> None:
    """Make `flash_mla`, `mamba_ssm` and `causal_conv1d` import as tegula's kernels, for the rest of this process.

    Call this before importing a model's code, which looks the packages up only once. With `names`, only those packages
    are provided. An installed package of the same name keeps every name that tegula does not provide.
    """
    available = packages()
    for name in names or available:
        if name not in available:
            raise ValueError(f"tegula.compat.install: a name must be one of {available}, found {name!r}")
        loaded = sys.modules.get(name)
        if loaded is not None and not is_stand_in(loaded):
            raise RuntimeError(f"tegula.compat.install: {name} is already imported; call install() before that import")

    new = set(names or available) - _hook.names
    if late := sorted({module for name in new for module in _modules_without(name)}):
        warnings.warn(
            f"tegula.compat.install() comes too late for {', '.join(late)}, which already looked for the kernels. "
            "Call it before that import, or call tegula.patch(model).",
            RuntimeWarning,
            stacklevel=2,
        )
    _hook.names |= new
    if _hook not in sys.meta_path:
        sys.meta_path.insert(0, _hook)


def is_stand_in(module: ModuleType) -> bool:
    """Tell a module that has tegula's functions from one of the package that they stand in for."""
    return module.__name__.startswith(f"{__name__}.") or OVERLAID in vars(module)


def _modules_without(package: str) -> list[str]:
    """Name the modules that have settled for None, or in transformers for plain PyTorch."""
    function = _LOOKED_UP[package]
    return [
        name
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and (
            vars(module).get(function, ...) is None
            or (name.startswith("transformers.models.") and any(key.endswith(function) for key in vars(module)))
        )
    ]
