"""The parts of `make bench`. Each module has some measurements, in `PARTS`, and the tables that show them, in `TABLES`.

A part is a function of the run's options and a recorder. Where it compares systems they take turns, since a machine's
speed drifts.
"""

from benchmarks.parts import (
    faults,
    growth,
    healthy,
    nodes,
    overhead,
    real,
    recovery,
    scale,
    soak,
    stragglers,
    streams,
    trainer,
)

_MODULES = (trainer, real, growth, streams, recovery, healthy, overhead, nodes, scale, stragglers, faults, soak)
PARTS = {name: part for module in _MODULES for name, part in module.PARTS.items()}
TABLES = {name: table for module in _MODULES for name, table in module.TABLES.items()}
