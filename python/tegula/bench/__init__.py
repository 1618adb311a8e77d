"""Times operations against the limits of the device at hand, and against peers.

`print(bench.table(bench.run(bench.rows(device, "ssd"), device)))` is what `tegula bench ssd` does.
"""

from tegula.bench._limits import Limits, limits
from tegula.bench._plot import plot
from tegula.bench._report import table, to_json
from tegula.bench._row import Call, Row, Work, import_peer, rows, select
from tegula.bench._run import Result, measure, run
from tegula.bench._sweep import Dice, sweep
from tegula.bench._timing import time_calls

__all__ = [
    "Call",
    "Dice",
    "Limits",
    "Result",
    "Row",
    "Work",
    "import_peer",
    "limits",
    "measure",
    "plot",
    "rows",
    "run",
    "select",
    "sweep",
    "table",
    "time_calls",
    "to_json",
]
