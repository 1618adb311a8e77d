"""Puts tegula's kernels into a loaded transformers model."""

from dataclasses import dataclass, field

from torch import nn
from torch.torch_version import TorchVersion

_OLDEST_TRANSFORMERS = "5.17"


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did, by the names of `model.named_modules()`."""

    patched: dict[str, str] = field(default_factory=dict)
    """What each module now runs."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why a Mamba mixer or a latent attention was left alone."""

    def __str__(self) -> str:
        lines = []
        for verb, modules in (("patched", self.patched), ("skipped", self.skipped)):
            for text in dict.fromkeys(modules.values()):
                names = [name for name in modules if modules[name] == text]
                lines.append(f"{verb} {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {text}")
        return "\n".join(lines) or "patched nothing: the model has no Mamba-2 mixer and no latent attention"


def patch(model: nn.Module) -> PatchReport:
    """Make a transformers model's Mamba-2 mixers and latent attention run on tegula, and report what was patched.

    Only this model changes. Its weights, its state dict and its caches stay as they are.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"patch: model must be a torch.nn.Module, found {type(model).__name__}")
    import transformers  # It is slow to import, and optional.

    from tegula._patch import attention, mixer

    report = PatchReport()
    for name, module in model.named_modules():
        for family in (mixer, attention):
            if not family.resembles(module):
                continue
            kind = type(module)
            if not kind.__module__.startswith("transformers.models.") or kind.__name__ not in family.CLASSES:
                report.skipped[name] = f"tegula does not know {kind.__module__}.{kind.__name__}"
            elif TorchVersion(transformers.__version__) < _OLDEST_TRANSFORMERS:
                report.skipped[name] = f"transformers {transformers.__version__} is older than {_OLDEST_TRANSFORMERS}"
            elif reason := family.obstacle(module):
                report.skipped[name] = reason
            else:
                family.apply(module)
                report.patched[name] = f"{kind.__name__} {family.EFFECT}"
    return report
