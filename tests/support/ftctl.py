"""Runs `ftctl` in the test's own process, which saves the second that its imports take."""

import contextlib
import io
import sys
from types import SimpleNamespace
from unittest import mock

from ft_supervisor.ctl.main import main


def ftctl(*arguments, exit_code=0):
    """Return its `stdout`, `stderr` and `exit_code`. With None for the exit code, any is accepted."""
    out, err = io.StringIO(), io.StringIO()
    command = mock.patch.object(sys, "argv", ["ftctl", *map(str, arguments)])
    try:
        with command, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            main()
    except SystemExit as ending:
        assert exit_code in (None, ending.code), out.getvalue() + err.getvalue()
        return SimpleNamespace(stdout=out.getvalue(), stderr=err.getvalue(), exit_code=ending.code)
