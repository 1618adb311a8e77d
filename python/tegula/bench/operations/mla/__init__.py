"""MLA at the shapes of real models, over pages in random order."""

from tegula.bench.operations.mla._drawn import draw
from tegula.bench.operations.mla._real import shapes
from tegula.bench.operations.mla._tuned import rows

__all__ = ["draw", "rows", "shapes"]
