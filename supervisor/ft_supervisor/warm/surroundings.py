"""What a script can set up, besides variables, that a library may take on when it is imported."""

import logging
import os
import sys

from ft_supervisor import torch_private
from ft_supervisor.warm.libraries import spec_of


class Surroundings:
    """Make one when a rank starts."""

    def __init__(self) -> None:
        # `logging.config` disables the loggers that exist, and may leave no other trace.
        self._logger = logging.getLogger(__name__)
        self._at_start = self._now()

    def have_changed(self) -> bool:
        return self._now() != self._at_start

    def have_tensor_defaults_changed(self) -> bool:
        return _has_other_tensor_defaults() != self._at_start[-1]

    def _now(self) -> list[object]:
        root = logging.root
        logs = [list(root.handlers), root.level, root.manager.disable, logging.getLoggerClass(), self._logger.disabled]
        try:
            folder = os.getcwd()
        except OSError:  # it has been removed
            folder = None
        return [sys.stdout, sys.stderr, folder, logs, _has_other_tensor_defaults()]


def _has_other_tensor_defaults() -> bool:
    # Asking a torch that is still being imported raises.
    is_loaded = (spec := spec_of("torch")) is not None and not getattr(spec, "_initializing", False)
    return is_loaded and torch_private.has_other_tensor_defaults()
