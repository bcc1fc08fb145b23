"""Lets the launcher tell a rank that has died in its script's imports, perhaps of the warm start, from any other.

The rank keeps its gate open until then, and writes a byte to it once a failure would be the script's own.
"""

import contextlib
import os
import socket
import traceback

from ft_supervisor.warm import libraries

# These say what is wrong with the script or its files, wherever they are raised.
_THE_SCRIPTS_OWN = (SystemExit, KeyboardInterrupt, ModuleNotFoundError, SyntaxError, OSError)


class EarlyEnd:
    def __init__(self, gate: socket.socket, last_import: tuple[int, str] | None) -> None:
        """`last_import` is the line of the last import at the script's top, and the module that it names last."""
        self._gate, self._last_import, self._pid = gate, last_import, os.getpid()
        self.is_possible = True
        if last_import is None:
            self.rule_out()

    def note_import(self, line: int, module: str) -> None:
        """The script's own file has finished an import."""
        if self._last_import and (line > self._last_import[0] or (line, module) == self._last_import):
            self.rule_out()

    def note_error(self, error: BaseException) -> None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        files = [name for frame in frames if not (name := frame.f_code.co_filename).startswith("<")]
        innermost = next((name for name in reversed(files) if not libraries.is_standard(name)), "")
        is_ours = os.path.dirname(innermost) == os.path.dirname(__file__)
        if isinstance(error, _THE_SCRIPTS_OWN) or not (is_ours or libraries.is_installed(innermost)):
            self.rule_out()

    def rule_out(self) -> None:
        if self.is_possible and os.getpid() == self._pid:
            self.is_possible = False
            with contextlib.suppress(OSError), self._gate:
                self._gate.send(b".", socket.MSG_NOSIGNAL)
