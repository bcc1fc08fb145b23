"""Libraries that look at the rank when they are imported, and are preloaded since a rank can redo that."""

import logging
import os
import sys
from collections.abc import Iterable
from typing import Any

_LIGHTNINGS_RANK = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "JSM_NAMESPACE_RANK")
# Each of these modules sets `rank_zero_only.rank` from the first of its variables that is set.
_RANK_READERS = {
    "lightning.fabric.utilities.rank_zero": _LIGHTNINGS_RANK,
    "lightning_fabric.utilities.rank_zero": _LIGHTNINGS_RANK,
    "torchmetrics.utilities.prints": ("LOCAL_RANK",),
}
# Each of these gives its logger a handler on `sys.stderr`: always, or only if the root logger has none.
_ALWAYS_LOGS = ("lightning", "torchmetrics")
_LOGS_UNLESS_CONFIGURED = ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning")


def is_redone(reader: str, variable: str) -> bool:
    return variable in _RANK_READERS.get(reader, ())


class Amendments:
    """Make one in the template's fork, before the script can change what it notes."""

    def __init__(self) -> None:
        self._handlers = {
            name: list(logging.getLogger(name).handlers)
            for name in (*_ALWAYS_LOGS, *_LOGS_UNLESS_CONFIGURED)
            if name in sys.modules
        }
        self._settled: list[Any] = []

    def at_start(self) -> None:
        """A script may use a library without ever reaching its import, through another that is preloaded."""
        for name in _RANK_READERS.keys() & sys.modules.keys():
            _set_rank(name)

    def at_import(self, modules: Iterable[str]) -> None:
        for name in modules:
            # Lightning's two names share the function, and the first to be imported sets its rank.
            if name in _RANK_READERS and (function := sys.modules[name].rank_zero_only) not in self._settled:
                self._settled.append(function)
                _set_rank(name)
            for handler in self._handlers.pop(name, ()):
                if name in _LOGS_UNLESS_CONFIGURED and logging.root.hasHandlers():
                    logging.getLogger(name).removeHandler(handler)
                    logging.getLogger(name).propagate = True
                elif type(handler) is logging.StreamHandler:
                    handler.stream = sys.stderr


def _set_rank(name: str) -> None:
    value = next((os.environ[key] for key in _RANK_READERS[name] if key in os.environ), "0")
    sys.modules[name].rank_zero_only.rank = int(value)
