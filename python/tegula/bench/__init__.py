"""Times operations against the limits of the device at hand, and against peers.

`print(bench.table(bench.run(bench.rows(device, "ssd"), device)))` is what `tegula bench ssd` does.
"""

from tegula.bench._interfaces import INTERFACES, through
from tegula.bench._limits import Limits, limits
from tegula.bench._plot import plot
from tegula.bench._report import table, to_json
from tegula.bench._row import Call, Row, Work, import_peer, rows, select, shapes
from tegula.bench._run import Result, measure, run
from tegula.bench._sweep import TYPE_NAMES, Dice, sweep
from tegula.bench._timing import time_calls
from tegula.bench._training import Training

__all__ = [
    "INTERFACES",
    "TYPE_NAMES",
    "Call",
    "Dice",
    "Limits",
    "Result",
    "Row",
    "Training",
    "Work",
    "import_peer",
    "limits",
    "measure",
    "plot",
    "rows",
    "run",
    "select",
    "shapes",
    "sweep",
    "table",
    "through",
    "time_calls",
    "to_json",
]
